//! The hooks on contexts. A pool has streams and events in its context, so it must be closed first.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use vmpool_lock::sync::Unpoisoned;

use super::shortage::retry;
use crate::driver::{Context, Device, Outcome};
use crate::entry::watch_forks;
use crate::state::context_lock::{self, Exclusive};
use crate::state::ledger::{self, Until};
use crate::state::{self, guest, pools};

/// The counts that the program has been seen to take on each primary context.
fn counts() -> MutexGuard<'static, BTreeMap<Device, isize>> {
    static COUNTS: Mutex<BTreeMap<Device, isize>> = Mutex::new(BTreeMap::new());
    watch_forks();
    COUNTS.lock().unpoisoned()
}

/// `cuCtxCreate`, in any version.
///
/// # Safety
/// `context` is the pointer that `driver` passes.
pub unsafe fn create(context: *const Context, driver: impl Fn() -> Outcome) -> Outcome {
    retry(driver)?;
    // SAFETY: the driver has just written it.
    let context = unsafe { *context };
    // Another thread may still be ending a context that had this handle.
    let _guard = context_lock::shared(context);
    state::write().created.push(context);
    Ok(())
}

/// `cuCtxDestroy`, which the driver refuses for a primary context.
pub fn destroy(context: Context, driver: impl Fn() -> Outcome) -> Outcome {
    end(&context_lock::exclusive(context), driver)
}

fn end(guard: &Exclusive, driver: impl Fn() -> Outcome) -> Outcome {
    pools::close(guard, |pool| !pool.is_primary);
    driver()?;
    forget(guard.context);
    Ok(())
}

fn forget(ended: Context) {
    ledger::expire(Until::EndOf(ended));
    let mut state = state::write();
    state.created.retain(|&it| it != ended);
    state.failed.retain(|&it| it != ended);
    state.grants.retain(|grant| grant.context != Some(ended));
    state.late_frees.retain(|block| block.context != Some(ended));
    state.captures.retain(|capture| capture.context != ended);
    if state.captures.is_empty() {
        ledger::expire(Until::CapturesEnd);
    }
}

/// `cuCtxAttach`, which takes another count on the current context.
///
/// # Safety
/// `context` is the pointer that `driver` passes.
pub unsafe fn attach(context: *const Context, driver: impl Fn() -> Outcome) -> Outcome {
    let _guard = context_lock::shared(Context::current().unwrap_or_default());
    driver()?;
    // SAFETY: the driver has just written it.
    let context = unsafe { *context };
    let created = &mut state::write().created;
    if created.contains(&context) {
        created.push(context);
    }
    Ok(())
}

/// `cuCtxDetach`. A created context ends with its last count.
pub fn detach(context: Context, driver: impl Fn() -> Outcome) -> Outcome {
    let guard = context_lock::exclusive(context);
    if state::read().created.iter().filter(|&&it| it == context).count() == 1 {
        return end(&guard, driver);
    }
    driver()?;
    let created = &mut state::write().created;
    if let Some(index) = created.iter().position(|&it| it == context) {
        created.swap_remove(index);
    }
    Ok(())
}

/// `cuDevicePrimaryCtxReset`.
pub fn reset(device: Device, driver: impl Fn() -> Outcome) -> Outcome {
    let Some(context) = device.primary() else { return driver() };
    guest::end_context(device);
    let guard = context_lock::exclusive(context);
    pools::close(&guard, |_| true);
    driver()?;
    forget(context);
    Ok(())
}

/// `cuDevicePrimaryCtxRetain`.
pub fn retain(device: Device, driver: impl Fn() -> Outcome) -> Outcome {
    retry(driver)?;
    *counts().entry(device).or_default() += 1;
    Ok(())
}

/// `cuDevicePrimaryCtxRelease`. The pool has a count too, and gives it up with the program's last.
///
/// A pool with live blocks stays, and only trims: a library may have taken a count by some way of
/// its own, and still be using them.
pub fn release(device: Device, driver: impl Fn() -> Outcome) -> Outcome {
    let primary = device.primary();
    driver()?;
    let left = *counts().entry(device).and_modify(|count| *count -= 1).or_default();
    // At exit the system takes the memory back sooner than the pool could.
    let Some(context) = primary.filter(|_| left <= 0 && !pools::is_exiting()) else {
        return Ok(());
    };
    let guard = context_lock::exclusive(context);
    if !state::has_capture() {
        pools::close(&guard, |pool| pool.is_empty() && pool.imports().is_empty());
    }
    if device.primary().is_none() {
        forget(context);
    }
    drop(guard);
    pools::lock(context).inspect(|pool| _ = pool.try_trim());
    Ok(())
}
