//! A value for each shard, behind a lock that the shard's owner gets round.
//!
//! It is a [`BiasedLock`](crate::exclusion::BiasedLock) whose favoured thread is known beforehand. So one
//! bias will do, and that lies beside the value with no pointer to follow.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use crossbeam_utils::CachePadded;

use crate::exclusion::Bias;
use crate::shard::{self, SHARDS};
use crate::sync::{Mutex, STREAK, Unpoisoned, UnsafeCell, heavy_fence};

/// Each value is made when it is first locked.
pub struct Sharded<T>([CachePadded<OnceLock<Shard<T>>>; SHARDS]);

#[derive(Default)]
struct Shard<T> {
    bias: Bias,
    /// How often the owner must still take the lock, with nobody in between, before it gets its
    /// bias back. It has that just when this is zero.
    turns_to_go: Mutex<usize>,
    value: UnsafeCell<T>,
}

// SAFETY: as with a mutex, one thread at a time reaches the value.
unsafe impl<T: Send> Sync for Shard<T> {}

impl<T: Default> Sharded<T> {
    /// With no value yet.
    #[allow(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self([const { CachePadded::new(OnceLock::new()) }; SHARDS])
    }

    /// Whether `shard` has ever been locked.
    pub fn is_used(&self, shard: usize) -> bool {
        self.0.get(shard).is_some_and(|slot| slot.get().is_some())
    }

    /// Waits for the lock of `shard`, which is below [`SHARDS`], and for its owner to leave.
    pub fn lock(&self, shard: usize) -> impl DerefMut<Target = T> {
        let Shard { bias, turns_to_go, value } = self.0[shard].get_or_init(Shard::default);
        let mut turns = turns_to_go.lock().unpoisoned();
        if shard != shard::own() {
            if std::mem::replace(&mut *turns, STREAK) == 0 {
                bias.revoke();
                heavy_fence();
                bias.wait_until_empty();
            }
        } else if *turns > 0 {
            *turns -= 1;
            if *turns == 0 {
                bias.grant();
            }
        }
        Inside { value, _way: turns }
    }

    /// The shard that this thread owns, if it has one and that is in use.
    #[inline(always)]
    pub fn own(&self) -> Option<OwnShard<'_, T>> {
        Some(OwnShard(self.0.get(shard::own())?.get()?, PhantomData))
    }
}

/// An owner's way round its shard's lock. It cannot leave the thread.
pub struct OwnShard<'a, T>(&'a Shard<T>, PhantomData<*const ()>);

impl<T> OwnShard<'_, T> {
    /// The value, unless another thread has lately taken the lock. Others spin until it is dropped.
    ///
    /// # Safety
    /// This thread still owns the shard, and reaches the value only through the result meanwhile.
    #[inline(always)]
    pub unsafe fn enter(&self) -> Option<impl DerefMut<Target = T>> {
        Some(Inside { _way: self.0.bias.enter()?, value: &self.0.value })
    }
}

/// The value, with the lock or the bias that keeps other threads out.
struct Inside<'a, T, W> {
    value: &'a UnsafeCell<T>,
    _way: W,
}

impl<T, W> Deref for Inside<'_, T, W> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mutex has one holder, who is the owner or has waited for the owner to leave.
        unsafe { &*self.value.get() }
    }
}

impl<T, W> DerefMut for Inside<'_, T, W> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *self.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::thread;

    use super::*;

    #[test]
    fn the_owner_is_turned_away_after_a_visit_and_let_back_after_a_streak() {
        let _turn = shard::CLAIMING.lock();
        shard::settle();
        let (sharded, shard) = (Sharded::<usize>::new(), shard::usual());
        *sharded.lock(shard) += 1;
        let own = sharded.own().expect("this needs a kernel with `membarrier`");
        // SAFETY: the result is dropped at once.
        let read = || unsafe { own.enter() }.map(|value| *value);
        assert_eq!(read(), Some(1));
        thread::scope(|scope| _ = scope.spawn(|| *sharded.lock(shard) += 1));
        for _ in 0..STREAK {
            assert_eq!(read(), None);
            drop(sharded.lock(shard));
        }
        assert_eq!(read(), Some(2));
    }

    #[test]
    fn an_owner_and_a_visitor_lose_no_update() {
        shard::settle();
        let (sharded, shard) = (Sharded::<usize>::new(), shard::usual());
        let add = |value: &mut usize| *value = black_box(*value) + 1;
        let own_updates = AtomicUsize::new(0);
        thread::scope(|scope| {
            let visitor = scope.spawn(|| {
                for _ in 0..200 {
                    add(&mut sharded.lock(shard));
                    // Long enough for the owner to get its bias back.
                    let goal = own_updates.load(Relaxed) + 2 * STREAK;
                    while own_updates.load(Relaxed) < goal {
                        thread::yield_now();
                    }
                }
            });
            while !visitor.is_finished() {
                let own = sharded.own();
                // SAFETY: the lock is taken only if there is no result.
                match own.as_ref().and_then(|own| unsafe { own.enter() }) {
                    Some(mut value) => add(&mut value),
                    None => add(&mut sharded.lock(shard)),
                }
                own_updates.fetch_add(1, Relaxed);
            }
        });
        assert_eq!(*sharded.lock(shard), own_updates.into_inner() + 200);
    }
}
