//! What mapped memory costs: a copy between new blocks, and the slowest allocation when sizes never
//! repeat. It needs a GPU with 32 GiB free.

use std::ptr;
use std::time::Instant;

use vmpool::{Pool, PoolBuilder};
use vmpool_sys::{self as sys, Driver};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
const COPY: usize = 4 * GIB;
const CHURN_BLOCKS: usize = 20_000;
const CHURN_LIVE: usize = 8 * GIB;
const STALL_SECONDS: f64 = 5e-3;

fn main() -> Result {
    let granule = match Pool::new(0) {
        Ok(pool) => pool.granule(),
        Err(why) => {
            println!("mapping is not timed without a GPU: {why}");
            return Ok(());
        }
    };
    let driver = Driver::load()?;
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a `CUcontext`, which the first call fills in.
    unsafe {
        driver.cuDevicePrimaryCtxRetain(&mut context, 0).ok()?;
        driver.cuCtxSetCurrent(context).ok()?;
    }
    let per_granule = granule_seconds(driver, granule)?;
    println!("creating and mapping one granule: {:.1} us", per_granule * 1e6);

    let settings: [(_, fn() -> PoolBuilder); 2] = [
        ("default", Pool::builder),
        // SAFETY: this thread alone uses the pools, and captures nothing.
        ("with compaction", || unsafe { Pool::builder().compact_before_out_of_memory() }),
    ];
    for (name, builder) in settings {
        println!("{name}");
        churn(&builder().build()?, per_granule)?;
        copy(driver, &builder().build()?)?;
        // The driver clears released memory in the background, and new mappings wait for that.
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    Ok(())
}

/// The median time to create a granule, map it and open it to the device.
fn granule_seconds(driver: &Driver, granule: usize) -> Result<f64> {
    const COUNT: usize = 256;
    let location = sys::CUmemLocation { type_: sys::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
    let type_ = sys::CU_MEM_ALLOCATION_TYPE_PINNED;
    let properties = sys::CUmemAllocationProp { type_, location, ..Default::default() };
    let access = sys::CUmemAccessDesc { location, flags: sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    let (mut base, mut times) = (0, Vec::new());
    // SAFETY: each chunk is mapped once inside the reserved range, and nothing uses the memory.
    unsafe {
        driver.cuMemAddressReserve(&mut base, COUNT * granule, 0, 0, 0).ok()?;
        for address in (base..).step_by(granule).take(COUNT) {
            let (start, mut chunk) = (Instant::now(), 0);
            driver.cuMemCreate(&mut chunk, granule, &properties, 0).ok()?;
            driver.cuMemMap(address, granule, 0, chunk, 0).ok()?;
            driver.cuMemSetAccess(address, granule, &access, 1).ok()?;
            times.push(start.elapsed().as_secs_f64());
            driver.cuMemRelease(chunk).ok()?; // The memory stays until it is unmapped.
        }
        driver.cuMemUnmap(base, COUNT * granule).ok()?;
        driver.cuMemAddressFree(base, COUNT * granule).ok()?;
    }
    Ok(median(times))
}

/// Copies between two new blocks and between two of `cuMemAlloc`, in turns.
fn copy(driver: &Driver, pool: &Pool) -> Result {
    let stream = pool.stream();
    let blocks = [stream.alloc::<u8>(COPY)?, stream.alloc::<u8>(COPY)?];
    let mut plain = [0; 2];
    for address in &mut plain {
        // SAFETY: the pointer is to a `CUdeviceptr`.
        unsafe { driver.cuMemAlloc(address, COPY) }.ok()?;
    }
    let time = |[to, from]: [u64; 2]| -> Result<f64> {
        let start = Instant::now();
        // SAFETY: both ranges are live until the wait below is over.
        unsafe { driver.cuMemcpyDtoDAsync(to, from, COPY, stream.as_raw()) }.ok()?;
        stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64())
    };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..31 {
        ours.push(time(blocks.each_ref().map(|block| block.address()))?);
        theirs.push(time(plain)?);
    }
    for address in plain {
        // SAFETY: it came from `cuMemAlloc`, and the stream is idle.
        unsafe { driver.cuMemFree(address) }.ok()?;
    }
    let (ours, theirs) = (median(ours) * 1e3, median(theirs) * 1e3);
    let ratio = ours / theirs;
    println!("  a 4 GiB copy: {ours:.3} ms, over {theirs:.3} on cuMemAlloc memory: {ratio:.3}");
    Ok(())
}

/// Blocks of 1 MiB to 1 GiB, spread evenly by logarithm. Random ones go to make room for each.
fn churn(pool: &Pool, per_granule: f64) -> Result {
    let (mut live, mut room) = (Vec::<vmpool::DeviceBuffer<u8>>::new(), CHURN_LIVE);
    let (mut excesses, mut slowest_free) = (Vec::with_capacity(CHURN_BLOCKS), 0.0_f64);
    let (mut random, began) = (fastrand::Rng::with_seed(1), Instant::now());
    for index in 0..CHURN_BLOCKS {
        let bytes = (MIB as f64 * (10.0 * random.f64()).exp2()) as usize;
        while room < bytes {
            let block = live.swap_remove(random.usize(..live.len()));
            room += block.len();
            let start = Instant::now();
            drop(block);
            slowest_free = slowest_free.max(start.elapsed().as_secs_f64());
        }
        let start = Instant::now();
        let block = pool.stream().alloc(bytes)?;
        let own_mapping = bytes.div_ceil(pool.granule()) as f64 * per_granule;
        excesses.push((start.elapsed().as_secs_f64() - own_mapping, index, bytes));
        live.push(block);
        room -= bytes;
    }
    let (elapsed, stats) = (began.elapsed(), pool.stats());
    let calls = stats.driver_calls as f64 / CHURN_BLOCKS as f64;
    let held = stats.peak_held as f64 / CHURN_LIVE as f64;
    println!("  churn: {elapsed:.2?}, {calls:.2} driver calls a block, held over live {held:.3}");

    excesses.sort_by(|a, b| b.0.total_cmp(&a.0));
    let stalls = excesses.partition_point(|excess| excess.0 > STALL_SECONDS);
    let (worst, index, bytes) = excesses[0];
    println!(
        "  worst allocation beyond mapping its block: {:.2} ms (block {index}, {} MiB); \
         {stalls} of {CHURN_BLOCKS} over {} ms; slowest free: {:.2} ms",
        worst * 1e3,
        bytes / MIB,
        STALL_SECONDS * 1e3,
        slowest_free * 1e3,
    );
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
