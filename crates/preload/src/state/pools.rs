//! Opens, locks and closes the pools, each under its context's lock.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use super::context_lock::{self, Exclusive};
use super::pool::ContextPool;
use super::process::{self, State};
use crate::driver::{Context, Device, Stream};
use crate::entry::enter;
use crate::report::say;

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// A pool that stays open, in a context where no capture begins unless this thread waits for long.
pub struct PoolGuard {
    // A count on it would be one that all threads share.
    pool: NonNull<ContextPool>,
    _guard: context_lock::Shared,
}

impl Deref for PoolGuard {
    type Target = ContextPool;

    fn deref(&self) -> &ContextPool {
        // SAFETY: the list keeps it until `close`, which waits for this guard.
        unsafe { self.pool.as_ref() }
    }
}

/// The context's pool, if it has one.
pub fn lock(context: Context) -> Option<PoolGuard> {
    let guard = context_lock::shared(context);
    Some(PoolGuard { pool: NonNull::from(&**process::read().pool_of(context)?), _guard: guard })
}

/// Each pool that `is_wanted` picks, one at a time. Drop one before asking for the next.
pub fn lock_each(is_wanted: impl Fn(&ContextPool) -> bool) -> impl Iterator<Item = PoolGuard> {
    let state = process::read();
    let contexts = state.pools.iter().filter(|pool| is_wanted(pool)).map(|pool| pool.context);
    Vec::from_iter(contexts).into_iter().filter_map(lock).filter(move |pool| is_wanted(pool))
}

/// As [`lock`], once `context` has a pool if it can have one.
pub fn lock_or_open(context: Context) -> Option<PoolGuard> {
    lock(context).or_else(|| {
        open(context);
        lock(context)
    })
}

/// Closes the context's pool, if there is one and `is_due` agrees. No other thread is in the context
/// afterwards.
pub fn close(guard: &Exclusive, is_due: impl Fn(&ContextPool) -> bool) {
    guard.outwait_users();
    let mut state = process::write();
    let is_it = |pool: &Arc<ContextPool>| pool.context == guard.context && is_due(pool);
    let Some(index) = state.pools.iter().position(is_it) else { return };
    let pool = state.pools.remove(index);
    state.closing.push(guard.context);
    drop(state);
    if !is_exiting() {
        pool.report();
    }
    let survivor = pool.close();
    let mut state = process::write();
    state.ended.extend(survivor);
    state.closing.retain(|&it| it != guard.context);
}

/// Call after freeing a block that has outlived its context.
pub fn trim_ended() {
    let ended = process::read().ended.clone();
    ended.iter().for_each(|pool| _ = pool.try_trim());
    process::write().ended.retain(|pool| !pool.is_empty());
}

/// If the pool of the stream's context has left the list, waits until it has let go of the stream.
pub fn wait_for_closing(stream: Stream) {
    let closing = process::read().closing.clone();
    let own = closing.into_iter().find(|&context| stream.context() == Ok(context));
    drop(own.map(context_lock::shared));
}

pub fn is_exiting() -> bool {
    IS_EXITING.load(Relaxed)
}

fn may_open(state: &State, context: Context) -> bool {
    state.pool_of(context).is_none()
        && !state.failed.contains(&context)
        && state.captures.is_empty()
}

fn open(context: Context) {
    if !may_open(&process::read(), context) {
        return;
    }
    let guard = context_lock::exclusive(context);
    // Another thread may have been first.
    if !may_open(&process::read(), context) {
        return;
    }
    let Ok(device) = context.device() else { return };
    let is_primary = !process::read().created.contains(&context);
    if is_primary {
        let Some(primary) = device.retain_if_active() else { return };
        if primary != context {
            _ = device.release();
            return;
        }
    }
    if let Err(error) = add(&guard, device, is_primary) {
        say(format_args!("device {} is left to the driver: {error}", device.0));
        process::write().failed.push(context);
    }
}

/// The pool of a primary context takes over the caller's count on it, which a failure releases.
fn add(guard: &Exclusive, device: Device, is_primary: bool) -> vmpool::Result<()> {
    let earlier = process::write().count_opening(device);
    let gate = gate(guard.context, device, earlier);
    // SAFETY: a created context ends only in a hook that closes its pool first. So does a primary
    // one, since the pool has a count on it.
    let pool = unsafe { ContextPool::open(guard.context, device, is_primary, earlier, gate) };
    let pool = Arc::new(pool.inspect_err(|_| _ = is_primary.then(|| device.release()))?);

    let mut state = process::write();
    // Whoever makes a later grant finds the pool in the list.
    state.pools.push(Arc::clone(&pool));
    let grants = state.grants_of(device);
    drop(state);
    watch_exit();

    let outcome = grants.iter().try_for_each(|grant| pool.allow_peer(grant.peer));
    drop(pool);
    outcome.inspect_err(|_| close(guard, |_| true))
}

/// Runs the steps that other processes order as a hook would: not as a capture begins, and
/// never on a pool that was closed, though that may live on in a context with the same handle.
fn gate(context: Context, device: Device, earlier: usize) -> impl Fn(&mut dyn FnMut()) {
    move |step| {
        enter(|| {
            if let Some(pool) = lock(context)
                && (pool.device, pool.earlier) == (device, earlier)
            {
                step();
            }
            Ok(())
        });
    }
}

/// The handler runs before those of the driver and the runtime, which were there first.
fn watch_exit() {
    extern "C" fn at_exit() {
        enter(|| {
            IS_EXITING.store(true, Relaxed);
            // It takes no context's lock, since a thread that has one may never let it go.
            process::read().pools.iter().for_each(|pool| pool.report());
            Ok(())
        });
    }
    static WATCHING: Once = Once::new();
    // SAFETY: a preloaded library is never unloaded, so the handler is there at exit.
    WATCHING.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}
