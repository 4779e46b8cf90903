//! The bias of a biased lock: one thread uses some data with plain loads and stores, until another
//! revokes that right.
//!
//! This is Dekker's exclusion with its fences made uneven: the owner's costs nothing, and the
//! other's interrupts every running thread. The owner never waits. It is only ever turned away.

use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicBool, Backoff, light_fence};

/// It starts granted.
#[derive(Default)]
pub struct Bias {
    is_occupied: AtomicBool,
    is_revoked: AtomicBool,
}

impl Bias {
    /// Runs `step`, unless the bias is revoked. Only the owner calls this.
    #[inline(always)]
    pub fn pass<T>(&self, step: impl FnOnce() -> Option<T>) -> Option<T> {
        let _inside = self.enter()?;
        step()
    }

    /// As [`pass`](Self::pass), for a step that lasts until the result is dropped.
    #[inline(always)]
    pub fn enter(&self) -> Option<impl Drop> {
        self.is_occupied.store(true, Relaxed);
        let exit = Exit(&self.is_occupied);
        light_fence();
        // Acquire: sees what was done while it was revoked.
        if self.is_revoked.load(Acquire) { None } else { Some(exit) }
    }

    /// Turns the owner away, from the next [`heavy_fence`](crate::sync::heavy_fence) on.
    pub fn revoke(&self) {
        self.is_revoked.store(true, Relaxed);
    }

    /// After that fence, waits out a step that began before it.
    pub fn wait_until_empty(&self) {
        let mut backoff = Backoff::default();
        while self.is_occupied.load(Acquire) {
            backoff.pause();
        }
    }

    /// Lets the owner pass again.
    #[inline]
    pub fn grant(&self) {
        self.is_revoked.store(false, Release);
    }
}

/// Ends the owner's step, even in a panic.
struct Exit<'a>(&'a AtomicBool);

impl Drop for Exit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: publishes the step to `wait_until_empty`.
        self.0.store(false, Release);
    }
}
