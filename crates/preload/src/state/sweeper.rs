//! Keeps the cache short-lived. A program expects memory that it has freed to be back on the card,
//! for other processes to have.
//!
//! A thread gives back whatever a pool has not needed for a whole period. What the mempools claim
//! stays, as it would in the driver.

use std::sync::Once;
use std::thread;
use std::time::Duration;

use vmpool::internal::{spawn, unless_exiting};

use super::pools::{self, PoolGuard};
use super::process;
use crate::entry::enter;

/// So freed memory stays for between one of these and two.
const PERIOD: Duration = Duration::from_millis(500);

/// A fence on an idle stream passes within microseconds, and these tries leave it much longer.
const TRIES: usize = 10;
const PAUSE: Duration = Duration::from_micros(500);

static STARTED: Once = Once::new();

/// Call once there is a pool.
pub fn start() {
    let sweep = || {
        for pool in pools::lock_each(|_| true).filter(|_| !process::has_capture()) {
            shed(&pool, pool.end_period());
        }
        Ok(())
    };
    let repeat = move || loop {
        thread::sleep(PERIOD);
        unless_exiting(|| enter(sweep));
    };
    STARTED.call_once(|| _ = spawn("vmpool-sweep", repeat));
}

/// Gives back at once all that the thread would later. With no pool it touches no state, so that the
/// child of a process which has yet to use the GPU can have pools of its own.
pub fn before_child() {
    if STARTED.is_completed() {
        enter(|| {
            pools::lock_each(|_| true).for_each(|pool| shed(&pool, 0));
            Ok(())
        });
    }
}

/// Gives back the cache beyond `keep` bytes and the claims, unless queued work may still use it.
pub fn shed(pool: &PoolGuard, keep: usize) {
    // A fence for a default stream goes on the legacy one, where it would make the later work of every
    // blocking stream wait for the earlier work of all the others.
    if pool.has_served_default_stream()
        && (process::has_capture() || !pool.context.is_legacy_idle())
    {
        return;
    }
    let keep = keep.saturating_add(process::read().claims_on(pool.device));
    for _ in 0..TRIES {
        if pool.try_shed(keep) {
            return;
        }
        thread::sleep(PAUSE);
    }
}
