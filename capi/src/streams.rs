//! A pool's streams by handle, and when each may be touched.
//!
//! The caller vouches for a handle while it has a block, a vector or a graph memory there, or has
//! retained it. Each such reason is a [`Hold`]. With none left the stream *rests*: it keeps its
//! caches, but the caller may destroy it. The next hold finds out whether the handle still names
//! the same stream.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rustc_hash::FxHashMap;
use vmpool::Stream;
use vmpool_lock::Thread;
use vmpool_lock::sync::Unpoisoned;

use crate::pool::Shared;
use crate::status::Result;

/// When a new stream finds this many at rest, those are retired. Most will have been destroyed.
pub(crate) const MAX_RESTING: usize = 64;

/// The two names of the legacy default stream, which is never destroyed, are 0 and this.
const LEGACY: usize = 1;

const PER_THREAD: usize = 2;

/// What the tables know a stream by. Each thread's default stream gets a number that no handle has.
#[inline(always)]
pub(crate) fn handle_of(raw: *mut c_void) -> usize {
    #[inline(never)]
    fn this_threads() -> usize {
        !Thread::current().number()
    }
    if raw.addr() == PER_THREAD { this_threads() } else { raw.addr() }
}

/// No warm call comes here: a ledger remembers the streams that its thread uses.
#[derive(Default)]
pub(crate) struct Streams {
    known: Mutex<FxHashMap<usize, Known>>,
    /// The pool's handle is gone, so a stream is retired as soon as it rests.
    is_closed: AtomicBool,
}

struct Known {
    adopted: Arc<Adopted>,
    retained: Option<Hold>,
}

/// One of the caller's streams, in one pool.
pub(crate) struct Adopted {
    handle: usize,
    stream: Stream,
    /// `None` once retired, which is for good.
    holds: Mutex<Option<usize>>,
    is_retained: AtomicBool,
    pool: Arc<Shared>,
}

/// Keeps a stream from resting. Drop it before the call that ends the caller's promise returns. The
/// last one calls the driver and may be the end of the pool, so it is never dropped in a ledger.
pub(crate) struct Hold(Arc<Adopted>);

impl Streams {
    /// # Safety
    /// `raw` must be null, or a stream that outlives the result.
    pub(crate) unsafe fn hold(pool: &Arc<Shared>, raw: *mut c_void) -> Result<Hold> {
        let (opened, handle) = (pool.open()?, handle_of(raw));
        let mut known = pool.streams.lock();
        if let Some(Known { adopted, .. }) = known.get(&handle)
            // SAFETY: passed on to the caller.
            && let Some(hold) = unsafe { Arc::clone(adopted).hold() }?
        {
            return Ok(hold);
        }
        known.remove(&handle);
        // Among many streams only some count, so that the cost of each does not grow with them.
        let counts = known.len().is_multiple_of((known.len() / MAX_RESTING).next_power_of_two());
        if counts && known.values().filter(|it| it.adopted.is_resting()).count() >= MAX_RESTING {
            known.retain(|_, it| !it.adopted.retire_if_resting());
        }
        // SAFETY: the stream is valid until the last hold goes, and rests from then on.
        let stream = unsafe { opened.adopt_stream(raw) }?;
        let (holds, is_retained) = (Mutex::new(Some(1)), AtomicBool::new(false));
        let pool = Arc::clone(pool);
        let hold = Hold(Arc::new(Adopted { handle, stream, holds, is_retained, pool }));
        let mut entry = Known { adopted: Arc::clone(&hold.0), retained: None };
        if handle <= LEGACY && !hold.pool().streams.is_closed.load(Relaxed) {
            entry.retain(&hold);
        }
        known.insert(handle, entry);
        Ok(hold)
    }

    /// Fails where [`hold`](Self::hold) would.
    ///
    /// # Safety
    /// `raw` must be null or a stream.
    #[cold]
    pub(crate) unsafe fn check(pool: &Arc<Shared>, raw: *mut c_void) -> Result {
        // SAFETY: the hold ends here.
        unsafe { Self::hold(pool, raw) }.map(drop)
    }

    /// Holds the stream until it is released.
    pub(crate) fn retain(&self, hold: Hold) {
        self.lock().entry(hold.0.handle).and_modify(|known| known.retain(&hold));
    }

    /// Gives up the hold of a stream that was retained. Ledgers may have more.
    pub(crate) fn release(&self, raw: *mut c_void) -> Option<Hold> {
        self.lock().get_mut(&handle_of(raw)).filter(|_| raw.addr() > LEGACY)?.release()
    }

    /// Releases every stream, and retires each now or when it comes to rest.
    pub(crate) fn close(&self) -> Vec<Hold> {
        let mut known = self.lock();
        self.is_closed.store(true, Relaxed);
        known.retain(|_, it| !it.adopted.retire_if_resting());
        known.values_mut().filter_map(Known::release).collect()
    }

    fn lock(&self) -> MutexGuard<'_, FxHashMap<usize, Known>> {
        self.known.lock().unpoisoned()
    }
}

impl Known {
    fn retain(&mut self, hold: &Hold) {
        self.retained.get_or_insert_with(|| hold.clone());
        self.adopted.is_retained.store(true, Relaxed);
    }

    fn release(&mut self) -> Option<Hold> {
        self.adopted.is_retained.store(false, Relaxed);
        self.retained.take()
    }
}

impl Adopted {
    /// `None` if it is retired, as it is from now on if its handle has gone to another stream.
    ///
    /// # Safety
    /// The handle names a stream that outlives the result.
    pub(crate) unsafe fn hold(self: Arc<Self>) -> Result<Option<Hold>> {
        let mut holds = self.holds.lock().unpoisoned();
        // SAFETY: passed on to the caller.
        if *holds == Some(0) && !unsafe { self.stream.resume() }? {
            *holds = None;
        }
        let Some(count) = &mut *holds else { return Ok(None) };
        *count += 1;
        drop(holds);
        Ok(Some(Hold(self)))
    }

    fn is_resting(&self) -> bool {
        matches!(*self.holds.lock().unpoisoned(), None | Some(0))
    }

    /// Says whether it is retired now.
    fn retire_if_resting(&self) -> bool {
        let mut holds = self.holds.lock().unpoisoned();
        holds.take_if(|count| *count == 0);
        holds.is_none()
    }
}

impl Hold {
    #[inline]
    pub(crate) fn stream(&self) -> &Stream {
        &self.0.stream
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Arc<Shared> {
        &self.0.pool
    }

    pub(crate) fn handle(&self) -> usize {
        self.0.handle
    }

    /// Whether the caller has retained the stream.
    #[inline]
    pub(crate) fn is_retained(&self) -> bool {
        self.0.is_retained.load(Relaxed)
    }

    /// A way back to the stream that keeps nothing alive.
    pub(crate) fn downgrade(&self) -> Weak<Adopted> {
        Arc::downgrade(&self.0)
    }

    pub(crate) fn is_of(&self, adopted: &Weak<Adopted>) -> bool {
        Arc::as_ptr(&self.0) == adopted.as_ptr()
    }

    /// Makes sure that `holds` hold this stream.
    pub(crate) fn join(&self, holds: &mut Vec<Self>) {
        if !holds.iter().any(|other| Arc::ptr_eq(&other.0, &self.0)) {
            holds.push(self.clone());
        }
    }
}

impl Clone for Hold {
    fn clone(&self) -> Self {
        self.0.holds.lock().unpoisoned().iter_mut().for_each(|count| *count += 1);
        Self(Arc::clone(&self.0))
    }
}

impl Drop for Hold {
    #[inline(never)]
    fn drop(&mut self) {
        let Adopted { handle, stream, holds, pool, .. } = &*self.0;
        let mut holds = holds.lock().unpoisoned();
        *holds = holds.map(|count| count - 1);
        if *holds != Some(0) {
            return;
        }
        // SAFETY: all memory of the stream has a hold, and only a hold gives out the stream.
        unsafe { stream.rest() };
        drop(holds);
        // If `close` came too early to retire this stream, its lock has shown us the flag.
        if pool.streams.is_closed.load(Relaxed)
            && let Entry::Occupied(known) = pool.streams.lock().entry(*handle)
            && known.get().adopted.retire_if_resting()
        {
            known.remove();
        }
    }
}
