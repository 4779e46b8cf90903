//! Giving all of a pool's memory back for a while, with every address kept.

use std::mem::MaybeUninit;

use vmpool::{Pool, Sleep};

use super::pool::{if_open, pool_of, vmpool_pool};
use crate::status::{required, run, vmpool_status};

/// Waits for all work on the device, and gives all of the pool's memory back to the card. Blocks
/// and vectors keep their addresses. With `keep_contents` their bytes are kept in host memory, and
/// otherwise they are unspecified after waking. A pool that is asleep stays as it is.
///
/// Until `vmpool_wake`, blocks can be freed, and allocations fail with `VMPOOL_ASLEEP`. It fails
/// while any block is exported.
///
/// # Safety
/// No stream of the device may be in a capture. From this call until the pool wakes, nothing may
/// queue or run work on its memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_sleep(
    pool: Option<&vmpool_pool>,
    keep_contents: bool,
) -> vmpool_status {
    let contents = if keep_contents { Sleep::KeepContents } else { Sleep::DiscardContents };
    run(|| {
        let pool = pool_of(pool)?;
        pool.put_off.notice();
        // SAFETY: passed on to the caller.
        unsafe { pool.open()?.sleep(contents) }?;
        Ok(())
    })
}

/// Maps memory at the same addresses again. If it cannot have all of it, it takes none, fails with
/// `VMPOOL_OUT_OF_MEMORY` and sleeps on. A pool that is awake stays as it is.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_wake(pool: Option<&vmpool_pool>) -> vmpool_status {
    if_open(pool, Pool::wake)
}

/// Stores in `*asleep` whether the pool must be woken before it is used.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_is_asleep(
    pool: Option<&vmpool_pool>,
    asleep: Option<&mut MaybeUninit<bool>>,
) -> vmpool_status {
    let asleep = asleep.map(|slot| slot.write(false));
    run(|| {
        *required("asleep", asleep)? = pool_of(pool)?.opened().is_some_and(Pool::is_asleep);
        Ok(())
    })
}
