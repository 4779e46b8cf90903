//! Giving all of a pool's memory back for a while, with every address kept.

use std::mem::MaybeUninit;

use super::pool::vmpool_pool;
use crate::status::{required, run, store, vmpool_status};

/// Waits for all work on the device, and gives all of the pool's memory back to the card. Blocks
/// and vectors keep their addresses. With `keep_contents` their bytes are kept in host memory, and
/// otherwise they are unspecified after waking. Every tag sleeps too. A pool that is asleep
/// stays as it is.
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
    run(|| unsafe { required("pool", pool)?.sleep(None, keep_contents, false) })
}

/// Maps memory at the same addresses again, for every tag too. If it cannot have all of that, it
/// takes none, fails with `VMPOOL_OUT_OF_MEMORY` and sleeps on.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_wake(pool: Option<&vmpool_pool>) -> vmpool_status {
    run(|| required("pool", pool)?.wake(None))
}

/// Stores in `*asleep` whether the whole pool must be woken before it is used.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_is_asleep(
    pool: Option<&vmpool_pool>,
    asleep: Option<&mut MaybeUninit<bool>>,
) -> vmpool_status {
    store("asleep", asleep, false, || required("pool", pool)?.is_asleep(None))
}
