//! Puts off the trims that a Python program asks for, where they have proved needless.
//!
//! Most loops call `empty_cache` against fragmentation, and the pool takes the memory again at
//! once. Others hand it to another library or process, or measure, and those must find it gone. A
//! *place* is a hash of the caller's whole stack. `evidence` keeps how each place's calls have
//! turned out, `trims` decides for one pool, and `timer` looks in between calls.
//!
//! Only the Python package and its shim call the functions here, so the header leaves them out.

mod evidence;
#[cfg(test)]
mod tests;
mod timer;
mod trims;

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use vmpool::internal::{Neighbours, is_in_driver_call};
use vmpool_lock::sync::Unpoisoned;

use self::timer::Timer;
use self::trims::Trims;
use crate::pool::{Shared, vmpool_pool};
use crate::stats::{fill_stats, vmpool_stats};
use crate::status::{required, run, vmpool_status};

/// The pools that have had a call of [`vmpool_request_trim`].
static POOLS: OnceLock<Mutex<Vec<Weak<Shared>>>> = OnceLock::new();

/// One pool's state, from its first such call. The lock is held through a trim, so that nobody
/// reads a figure while one is under way.
#[derive(Default)]
pub(crate) struct PutOff(Mutex<Option<(Trims, Timer)>>);

impl PutOff {
    /// Call before anything that could tell a trim that was put off from a real one.
    pub(crate) fn notice(&self) {
        self.with(Trims::notice);
    }

    /// Call before a trim that is always real.
    pub(crate) fn supersede(&self) {
        self.with(Trims::supersede);
    }

    fn with<R>(&self, step: impl FnOnce(&mut Trims) -> R) -> Option<R> {
        self.0.lock().unpoisoned().as_mut().map(|(trims, _)| step(trims))
    }
}

/// Trims the pool now, or later if the last calls from `place` have proved needless.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_request_trim(pool: Option<&vmpool_pool>, place: u64) -> vmpool_status {
    run(|| {
        let shared = &required("pool", pool)?.0;
        let Some(pool) = shared.opened() else { return Ok(()) };
        let mut state = shared.put_off.0.lock().unpoisoned();
        if state.is_none()
            && let Some(timer) = start_timer(Arc::downgrade(shared))
        {
            let mut neighbours = Neighbours::of(pool);
            *state = Some((Trims::new(pool.clone(), move || neighbours.look()), timer));
            enlist(Arc::downgrade(shared));
        }
        let Some((trims, timer)) = &mut *state else { return Ok(pool.trim().map(drop)?) };
        trims.request(place, &shared.usage, Instant::now())?;
        timer.wake();
        Ok(())
    })
}

/// Completes every pool's trim, since the caller is about to read the card's figures, allocate from
/// the driver, or start a process.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_complete_trims() {
    // `vmpool run` calls this from inside the driver's functions, where a pool may hold its locks.
    if is_in_driver_call() {
        return;
    }
    run(|| {
        let pools = POOLS.get().map(|pools| pools.lock().unpoisoned().clone()).unwrap_or_default();
        pools.iter().filter_map(Weak::upgrade).for_each(|shared| shared.put_off.notice());
        Ok(())
    });
}

/// Stores in `*count` how many calls of [`vmpool_request_trim`] were put off.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_count_put_off(
    pool: Option<&vmpool_pool>,
    count: Option<&mut MaybeUninit<u64>>,
) -> vmpool_status {
    run(|| {
        let put_off = required("pool", pool)?.0.put_off.with(|trims| trims.put_off());
        required("count", count)?.write(put_off.unwrap_or(0));
        Ok(())
    })
}

/// As `vmpool_get_stats`, for figures that the program will not see: it completes no trim.
///
/// # Safety
/// `stats` must be NULL or point to `struct_size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_peek_stats(
    pool: Option<&vmpool_pool>,
    stats: *mut vmpool_stats,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    run(|| unsafe { fill_stats(&required("pool", pool)?.0, stats) })
}

fn start_timer(shared: Weak<Shared>) -> Option<Timer> {
    Timer::start(move || {
        let Some(shared) = shared.upgrade() else { return false };
        shared.put_off.with(|trims| trims.tick(&shared.usage, Instant::now())).unwrap_or(false)
    })
}

fn enlist(shared: Weak<Shared>) {
    let pools = POOLS.get_or_init(|| {
        subscribe_to_launcher();
        Mutex::default()
    });
    let mut pools = pools.lock().unpoisoned();
    pools.retain(|it| it.strong_count() > 0);
    pools.push(shared);
}

/// Asks the library that `vmpool run` preloads, if it is there, to complete our trims too.
fn subscribe_to_launcher() {
    type Subscribe = extern "C" fn(extern "C" fn());
    // SAFETY: `crates/preload` defines the symbol with this signature, and is never unloaded.
    let subscribe = unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"vmpool_run_subscribe".as_ptr());
        mem::transmute::<*mut c_void, Option<Subscribe>>(symbol)
    };
    subscribe.inspect(|subscribe| subscribe(vmpool_complete_trims));
}
