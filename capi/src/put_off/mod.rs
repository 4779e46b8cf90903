//! Puts off the trims that a Python program asks for, where they have proved needless.
//!
//! Most loops call `empty_cache` against fragmentation, and the pool takes the memory again at
//! once. Others hand it to another library or process, or measure, and those must find it gone. A
//! *place* is a hash of the caller's whole stack. `evidence` keeps how each place's calls have
//! turned out, `trims` decides for one pool, and `timer` looks in between calls.

mod evidence;
#[cfg(test)]
mod tests;
mod timer;
mod trims;

use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use vmpool::Pool;
use vmpool::internal::{Neighbours, is_in_driver_call};
use vmpool_lock::sync::Unpoisoned;

use self::evidence::Place;
use self::timer::Timer;
use self::trims::Trims;
use crate::status::run;
use crate::usage::Usage;

/// Of each pool that has had a [request](PutOff::request).
static ALL: OnceLock<Mutex<Vec<&PutOff>>> = OnceLock::new();

/// One pool's trims.
#[derive(Default)]
pub struct PutOff {
    /// `None` until the first request. The lock is held through a trim, so that nobody reads a
    /// figure while one is under way.
    state: Mutex<Option<(Trims, Timer)>>,
}

impl PutOff {
    /// Trims `pool` now, or later if the last calls from `place` have proved needless. Only the
    /// Python package asks, and its pools last as long as the process.
    pub(crate) fn request(
        &'static self,
        pool: &Pool,
        usage: &'static Usage,
        place: Place,
    ) -> vmpool::Result<()> {
        let tick = || self.with(|trims| trims.tick(usage, Instant::now())).unwrap_or(false);
        let mut state = self.state.lock().unpoisoned();
        if state.is_none()
            && let Some(timer) = Timer::start(tick)
        {
            let mut neighbours = Neighbours::of(pool);
            *state = Some((Trims::new(pool.clone(), move || neighbours.look()), timer));
            ALL.get_or_init(Mutex::default).lock().unpoisoned().push(self);
        }
        let Some((trims, timer)) = &mut *state else { return pool.trim().map(drop) };
        trims.request(place, usage, Instant::now())?;
        timer.wake();
        Ok(())
    }

    /// Call before anything that could tell a trim that was put off from a real one.
    pub fn notice(&self) {
        self.with(Trims::notice);
    }

    /// Call before a trim that is always real.
    pub(crate) fn supersede(&self) {
        self.with(Trims::supersede);
    }

    /// Call as the pool is parted from its context. The next request starts afresh.
    pub(crate) fn forget(&self) {
        self.state.lock().unpoisoned().take();
    }

    /// How many requests were put off.
    pub fn count(&self) -> u64 {
        self.with(|trims| trims.put_off()).unwrap_or(0)
    }

    fn with<R>(&self, step: impl FnOnce(&mut Trims) -> R) -> Option<R> {
        self.state.lock().unpoisoned().as_mut().map(|(trims, _)| step(trims))
    }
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
        let all = ALL.get().map(|all| all.lock().unpoisoned().clone()).unwrap_or_default();
        all.into_iter().for_each(PutOff::notice);
        Ok(())
    });
}
