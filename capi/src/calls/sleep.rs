//! Giving all of a pool's memory back for a while, with every address kept.

use std::mem::MaybeUninit;

use vmpool::Pool;

use super::pool::vmpool_pool;
use crate::status::{required, run, store, vmpool_status};

/// Waits for all work on the device, and gives all of the pool's memory back to the card. Blocks
/// and vectors keep their addresses. With `keep_contents` their bytes are kept in host memory, and
/// otherwise they are unspecified after waking. A pool that is asleep stays as it is.
///
/// Until `vmpool_wake`, blocks can be freed, and allocations fail with `VMPOOL_ASLEEP`. It fails
/// while an importer has a block. Dedicated blocks stay on the card, with their contents.
///
/// # Safety
/// No stream of the device may be in a capture. From this call until the pool wakes, nothing may
/// queue or run work on its memory. A registration of any but a dedicated block, as with NCCL or a
/// network card, keeps the old memory and must not be used afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_sleep(
    pool: Option<&vmpool_pool>,
    keep_contents: bool,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    run(|| unsafe { required("pool", pool)?.sleep(keep_contents) })
}

/// Maps memory at the same addresses again. If it cannot have all of it, it takes none, fails with
/// `VMPOOL_OUT_OF_MEMORY` and sleeps on. A pool that is awake stays as it is.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_wake(pool: Option<&vmpool_pool>) -> vmpool_status {
    run(|| required("pool", pool)?.if_open(Pool::wake))
}

/// Stores in `*asleep` whether the pool must be woken before it is used.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_is_asleep(
    pool: Option<&vmpool_pool>,
    asleep: Option<&mut MaybeUninit<bool>>,
) -> vmpool_status {
    store("asleep", asleep, false, || {
        Ok(required("pool", pool)?.opened().is_some_and(Pool::is_asleep))
    })
}
