//! A last chance for the application to free memory before a request fails.

use std::fmt;
use std::sync::Arc;

use super::handle::Pool;
use crate::alloc::Callback;
use crate::error::Shortage;

/// Keeps a callback of [`Pool::on_out_of_memory`] in force, and owns it.
///
/// The pool does not, so the callback may own the pool's buffers and streams without a leak. If the
/// callback refers to whatever keeps this hook, make that a `Weak`. A call that another thread has
/// begun can outlast the drop.
#[must_use = "the callback is removed when this is dropped"]
pub struct OutOfMemoryHook {
    _callback: Arc<Callback>,
}

impl Pool {
    /// Calls `callback` before a request fails at the limit or on a full card, so that it can spill
    /// or evict. The request may be for a block, a vector's growth, an arena or a reservation.
    ///
    /// The callback returns whether it has freed anything. If so, the request is tried again, and
    /// the callback may be called again. If not, the next callback is asked, oldest first. A panic
    /// counts as `false`. After 32 calls in a row that leave no more room than before, the request
    /// fails.
    ///
    /// The callback runs on the thread that asked, perhaps on several at once, with no lock of the
    /// pool held. That thread may hold one of your locks, so prefer `try_lock`. The callback may
    /// copy, free and allocate, but its own requests call no callback, in any pool.
    ///
    /// It is not called:
    ///
    /// - for [`try_alloc`](crate::Stream::try_alloc);
    /// - on a stream in a capture or a capture scope;
    /// - while the whole pool sleeps, which includes its `wake`;
    /// - for a spent reservation, or for more than the pool could ever hold;
    /// - for spare room that a vector or an arena can do without.
    ///
    /// ```
    /// # use std::sync::{Arc, Mutex};
    /// # use vmpool::{Pool, testing::HostCard};
    /// # let pool = Pool::builder().host(HostCard::new(1 << 30)).limit(64 << 20).build()?;
    /// // The pool's limit is 64 MiB.
    /// let cache = Arc::new(Mutex::new(vec![pool.stream().alloc::<u8>(48 << 20)?]));
    /// let _hook = pool.on_out_of_memory({
    ///     let cache = Arc::clone(&cache);
    ///     move |_| cache.try_lock().is_ok_and(|mut cache| cache.pop().is_some())
    /// });
    /// pool.stream().alloc::<u8>(32 << 20)?;
    /// assert!(cache.lock().unwrap().is_empty());
    /// # Ok::<(), vmpool::Error>(())
    /// ```
    pub fn on_out_of_memory(
        &self,
        callback: impl Fn(&Shortage) -> bool + Send + Sync + 'static,
    ) -> OutOfMemoryHook {
        let (shared, callback): (_, Arc<Callback>) = (self.shared(), Arc::new(callback));
        if shared.born.is_current() {
            shared.callbacks.add(&callback);
        }
        OutOfMemoryHook { _callback: callback }
    }
}

impl fmt::Debug for OutOfMemoryHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OutOfMemoryHook").finish_non_exhaustive()
    }
}
