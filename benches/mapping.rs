//! What mapped memory costs: copies over large chunks and over granules, and the slowest allocation
//! when sizes never repeat. It needs a GPU with 32 GiB free.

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
    // It keeps the context alive, so that the next pool's time is not that of making one.
    let first = match Pool::builder().copy_kernel(false).build() {
        Ok(pool) => pool,
        Err(why) => {
            println!("mapping is not timed without a GPU: {why}");
            return Ok(());
        }
    };
    let start = Instant::now();
    let granule = Pool::builder().copy_kernel(true).build()?.granule();
    println!("a pool that loads the copy kernel: {:.1?}", start.elapsed());
    let driver = Driver::load()?;
    let mut context = ptr::null_mut();
    // SAFETY: the pointer is to a `CUcontext`, which the first call fills in.
    unsafe {
        driver.cuDevicePrimaryCtxRetain(&mut context, 0).ok()?;
        driver.cuCtxSetCurrent(context).ok()?;
    }
    drop(first);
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
        copy(driver, &builder().build()?, "new blocks")?;
        // The driver clears released memory in the background, and new mappings wait for that.
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    println!("with chunks of one granule");
    copy(driver, &Pool::builder().max_chunk(granule).build()?, "granules")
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

/// Copies in turns between two of `cuMemAlloc`'s blocks, and between two of the pool's: with the
/// driver's call, and with `copy_from`.
fn copy(driver: &Driver, pool: &Pool, memory: &str) -> Result {
    let stream = pool.stream();
    let (mut target, source) = (stream.alloc::<u8>(COPY)?, stream.alloc::<u8>(COPY)?);
    let mut plain = [0; 2];
    for address in &mut plain {
        // SAFETY: the pointer is to a `CUdeviceptr`.
        unsafe { driver.cuMemAlloc(address, COPY) }.ok()?;
    }
    let by_driver = |[to, from]: [u64; 2]| -> Result {
        // SAFETY: both ranges are live until `time` has waited for the stream.
        Ok(unsafe { driver.cuMemcpyDtoDAsync(to, from, COPY, stream.as_raw()) }.ok()?)
    };
    let time = |copy: &mut dyn FnMut() -> Result| -> Result<f64> {
        let start = Instant::now();
        copy()?;
        stream.synchronize()?;
        Ok(start.elapsed().as_secs_f64())
    };
    let [mut native, mut drivers, mut ours] = [const { Vec::new() }; 3];
    for _ in 0..31 {
        native.push(time(&mut || by_driver(plain))?);
        drivers.push(time(&mut || by_driver([target.address(), source.address()]))?);
        ours.push(time(&mut || Ok(target.copy_from(&source)?))?);
    }
    for address in plain {
        // SAFETY: it came from `cuMemAlloc`, and the stream is idle.
        unsafe { driver.cuMemFree(address) }.ok()?;
    }
    let native = median(native);
    println!(
        "  a 4 GiB copy on {memory}, over {:.3} ms on cuMemAlloc memory: \
         {:.3} by the driver, {:.3} by copy_from",
        native * 1e3,
        median(drivers) / native,
        median(ours) / native,
    );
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
