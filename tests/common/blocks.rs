//! Blocks whose contents can be checked, and the layouts that several tests start from.

use std::collections::BTreeSet;

use vmpool::{DeviceBuffer, Pool, Stream};

use super::{GRANULE, KIB, MIB, check};

/// A block with its seed written at both ends and at up to 64 places between. That
/// shows overlap and loss without touching every page of the host backend.
pub struct Stamped {
    pub buffer: DeviceBuffer<u8>,
    seed: u8,
}

impl Stamped {
    pub fn new(stream: &Stream, bytes: usize, seed: usize) -> vmpool::Result<Self> {
        Self::over(stream.alloc(bytes)?, seed)
    }

    pub fn over(buffer: DeviceBuffer<u8>, seed: usize) -> vmpool::Result<Self> {
        let (stream, mut block) = (buffer.stream().clone(), Self { buffer, seed: 0 });
        block.restamp(&stream, seed).map(|()| block)
    }

    pub fn restamp(&mut self, stream: &Stream, seed: usize) -> vmpool::Result<()> {
        self.buffer.record_use(stream)?;
        self.seed = (seed % 251) as u8;
        let values: Vec<_> = self.places().map(|at| (at, self.value(at))).collect();
        let mut view = self.buffer.on(stream)?;
        values.into_iter().try_for_each(|(at, value)| view.set(at, value))
    }

    #[track_caller]
    pub fn verify(&self) {
        for at in self.places() {
            assert_eq!(
                self.buffer.get(at).unwrap(),
                self.value(at),
                "byte {at} of {:?}",
                self.buffer
            );
        }
    }

    fn value(&self, at: usize) -> u8 {
        self.seed.wrapping_add((at % 241) as u8)
    }

    fn places(&self) -> impl Iterator<Item = usize> + use<> {
        let len = self.buffer.len();
        (0..len).step_by((len / 64).max(2 * MIB)).chain(len.checked_sub(1))
    }
}

/// Asserts that every element is `value`.
#[track_caller]
pub fn assert_all<'a>(memory: impl Into<vmpool::DeviceSlice<'a, u8>>, value: u8) {
    let bytes = memory.into().to_vec().unwrap();
    assert_eq!(bytes.iter().position(|&byte| byte != value), None, "expected only {value:#x}");
}

/// Makes all of `blocks`, and only then frees the second, the fourth and so on.
pub fn every_other<T>(blocks: impl IntoIterator<Item = T>) -> Vec<T> {
    let all = Vec::from_iter(blocks);
    all.into_iter().step_by(2).collect()
}

/// A block of 128 MiB that had to be stitched, and the block that keeps its pieces apart.
pub fn stitched(pool: &Pool) -> [DeviceBuffer<u8>; 2] {
    let alloc = |mib| pool.stream().alloc::<u8>(mib * MIB).unwrap();
    let (a, wall, b) = (alloc(64), alloc(64), alloc(64));
    let held = pool.stats().held;
    drop((a, b));
    let block = alloc(128);
    assert_eq!(pool.stats().held, held, "the block is made of the freed memory");
    [block, wall]
}

/// Frees every other one of `count` blocks, and asks for one as large as all that was freed.
/// Returns the blocks that are then live.
pub fn checkerboard(stream: &Stream, size: usize, count: usize) -> Vec<Stamped> {
    let mut blocks = every_other((0..count).map(|n| Stamped::new(stream, size, n).unwrap()));
    blocks.push(Stamped::new(stream, count / 2 * size, 7).unwrap());
    blocks.iter().for_each(Stamped::verify);
    check(&stream.pool().unwrap());
    blocks
}

/// The most that the promise allows under `limit`, beside blocks at these addresses and sizes.
pub fn largest_promised(limit: usize, blocks: impl Iterator<Item = (u64, usize)>) -> usize {
    let granules = blocks.filter(|&(_, len)| len > 0).flat_map(|(address, len)| {
        let len = len.next_multiple_of(256);
        // A small block counts with its size class.
        let step = if len <= 256 * KIB { (len.next_power_of_two() / 16).max(256) } else { 256 };
        let address = address as usize;
        address / GRANULE..(address + len.next_multiple_of(step)).div_ceil(GRANULE)
    });
    (limit / GRANULE).saturating_sub(granules.collect::<BTreeSet<_>>().len()) * GRANULE
}
