//! How the cost of a stream grows with their number. It runs on the host backend, since a GPU's
//! driver would be most of the time. Each ratio should be near 1.

use std::time::Instant;

use vmpool::testing::HostCard;
use vmpool::{DeviceBuffer, Pool, PoolBuilder, Result, Stream};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const FEW: usize = 4096;
const MANY: usize = 65_536;

/// A pool's settings for a number of streams.
type Settings = fn(PoolBuilder, usize) -> PoolBuilder;
/// What one stream does. It may add to the blocks that are kept to the end.
type Turn = fn(&Pool, &Stream, &mut Vec<DeviceBuffer<u8>>) -> Result<()>;

const ROOMY: Settings = |builder, _| builder;
const TIGHT: Settings = |builder, streams| builder.limit(streams * KIB + 2 * MIB);
const OVERFLOWING: Settings = |builder, _| builder.limit(2 * MIB).overflow(GIB);

const CASES: [(&str, Settings, Turn); 6] = [
    ("each keeps a large block", ROOMY, |_, stream, kept| {
        stream.alloc(300 * KIB).map(|block| kept.push(block))
    }),
    ("each keeps a small block, under a tight limit", TIGHT, |_, stream, kept| {
        stream.alloc(KIB).map(|block| kept.push(block))
    }),
    ("each fills a block and frees it", ROOMY, |_, stream, _| stream.alloc(KIB)?.fill(1_u8)),
    ("each frees a block and trims", ROOMY, |pool, stream, _| {
        stream.alloc::<u8>(KIB)?;
        pool.trim().map(drop)
    }),
    ("each overflows", OVERFLOWING, |_, stream, _| stream.alloc::<u8>(3 * MIB).map(drop)),
    ("all use one block", ROOMY, |pool, stream, kept| {
        if kept.is_empty() {
            kept.push(pool.stream().alloc(KIB)?);
        }
        kept[0].record_use(stream)
    }),
];

fn main() -> Result<()> {
    println!("| us a stream | among {FEW} | among {MANY} | ratio |\n|---|--:|--:|--:|");
    for (name, settings, turn) in CASES {
        let (few, many) = (micros(settings, turn, FEW)?, micros(settings, turn, MANY)?);
        println!("| {name} | {few:.1} | {many:.1} | {:.2} |", many / few);
    }
    Ok(())
}

/// Microseconds for each of `count` streams to be made, to have its turn and to go.
fn micros(settings: Settings, turn: Turn, count: usize) -> Result<f64> {
    let start = Instant::now();
    let pool = settings(Pool::builder().host(HostCard::new(80 * GIB)), count).build()?;
    let streams = (0..count).map(|_| pool.create_stream()).collect::<Result<Vec<_>>>()?;
    let mut kept = Vec::new();
    streams.iter().try_for_each(|stream| turn(&pool, stream, &mut kept))?;
    drop((kept, streams, pool));
    Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64)
}
