//! Opens, lends and closes the pools, each under its context's gate.

use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Once};

use crate::driver::{Context, Device, Stream};
use crate::entry::enter;
use crate::gate::{self, Exclusive};
use crate::mempool::MemPool;
use crate::pool::ContextPool;
use crate::report::say;
use crate::state::{self, State};

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// A pool that stays open, in a context where no capture begins or ends.
pub struct Held {
    // It is dropped first, so whoever gets the gate to itself has the only reference.
    pool: Arc<ContextPool>,
    _gate: gate::Shared,
}

impl Deref for Held {
    type Target = ContextPool;

    fn deref(&self) -> &ContextPool {
        &self.pool
    }
}

pub fn hold(context: Context) -> Option<Held> {
    let gate = gate::share(context);
    Some(Held { pool: Arc::clone(state::read().pool_of(context)?), _gate: gate })
}

/// Each pool that `is_wanted` picks, one at a time. Drop one before asking for the next.
pub fn hold_each(is_wanted: impl Fn(&ContextPool) -> bool) -> impl Iterator<Item = Held> {
    let state = state::read();
    let contexts = state.pools.iter().filter(|pool| is_wanted(pool)).map(|pool| pool.context);
    Vec::from_iter(contexts).into_iter().filter_map(hold).filter(move |pool| is_wanted(pool))
}

/// As [`hold`], once `context` has a pool if it can have one.
pub fn hold_or_open(context: Context) -> Option<Held> {
    hold(context).or_else(|| {
        open(context);
        hold(context)
    })
}

/// Closes the context's pool, if there is one and `is_due` agrees.
pub fn close(gate: &Exclusive, is_due: impl Fn(&ContextPool) -> bool) {
    let mut state = state::write();
    let is_it = |pool: &Arc<ContextPool>| pool.context == gate.context && is_due(pool);
    let Some(index) = state.pools.iter().position(is_it) else { return };
    let pool = Arc::into_inner(state.pools.remove(index)).expect("others need the gate");
    state.survivors.extend(pool.books().blocks().filter(|it| it.mempool.is_some()).cloned());
    state.closing.push(gate.context);
    drop(state);
    if !is_exiting() {
        pool.report();
    }
    pool.close();
    state::write().closing.retain(|&it| it != gate.context);
}

/// If the pool of the stream's context has left the list, waits until it has let go of the stream.
pub fn wait_for_closing(stream: Stream) {
    let closing = state::read().closing.clone();
    let own = closing.into_iter().find(|&context| stream.context() == Ok(context));
    drop(own.map(gate::share));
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
    if !may_open(&state::read(), context) {
        return;
    }
    let gate = gate::exclude_others(context);
    // Another thread may have been first.
    if !may_open(&state::read(), context) {
        return;
    }
    let Ok(device) = context.device() else { return };
    let is_primary = !state::read().created.contains(&context);
    if is_primary {
        let Some(primary) = device.retain_if_active() else { return };
        if primary != context {
            _ = device.release();
            return;
        }
    }
    if let Err(error) = add(&gate, device, is_primary) {
        say(format_args!("device {} is left to the driver: {error}", device.0));
        state::write().failed.push(context);
    }
}

/// The pool of a primary context takes over the caller's count on it, which a failure releases.
fn add(gate: &Exclusive, device: Device, is_primary: bool) -> vmpool::Result<()> {
    let earlier = state::write().count_opening(device);
    // SAFETY: a created context ends only in a hook that closes its pool first. So does a primary
    // one, since the pool has a count on it.
    let pool = unsafe { ContextPool::open(gate.context, device, is_primary, earlier) };
    let pool = Arc::new(pool.inspect_err(|_| _ = is_primary.then(|| device.release()))?);
    let default = device.default_mempool().ok();

    let mut state = state::write();
    let unknown = default.filter(|&handle| state.mempool(handle).is_none());
    state.mempools.extend(unknown.map(|handle| Arc::new(MemPool::new(handle, device))));
    // Whoever makes a later grant finds the pool in the list.
    state.pools.push(Arc::clone(&pool));
    let grants = state.grants_of(device);
    drop(state);
    watch_exit();

    let outcome = grants.iter().try_for_each(|grant| pool.allow_peer(grant.peer));
    drop(pool);
    outcome.inspect_err(|_| close(gate, |_| true))
}

/// The handler runs before those of the driver and the runtime, which were there first.
fn watch_exit() {
    extern "C" fn at_exit() {
        enter(|| {
            IS_EXITING.store(true, Relaxed);
            // It takes no gate, since a thread that has one may be waiting for good.
            state::read().pools.iter().for_each(|pool| pool.report());
            Ok(())
        });
    }
    static WATCHING: Once = Once::new();
    // SAFETY: a preloaded library is never unloaded, so the handler is there at exit.
    WATCHING.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}
