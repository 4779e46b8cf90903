//! A pool's streams by handle, and when each may be touched.
//!
//! The caller promises that a handle is valid while it has a block, a vector or a graph memory
//! there, or has retained it. Each such reason is a [`StreamRef`]. With none left the stream is put
//! to [rest](Stream::rest): it keeps its caches, but the caller may destroy it. The next reference
//! finds out whether the handle still names the same stream. If not, the old one is *retired*: it
//! gives up its caches, and is never used again. A block of `vmpool_alloc_async` is no such reason.

use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rustc_hash::FxHashMap;
use vmpool::{DeviceBuffer, Stream};
use vmpool_lock::Thread;
use vmpool_lock::sync::Unpoisoned;

use crate::pool::LazyPool;
use crate::status::Outcome;
use crate::tag::{Name, current_tag};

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

/// A pool with the caller's streams. It lasts as long as the pool's handle or any [`StreamRef`].
pub(crate) struct Streams {
    /// No warm call takes this lock: each shard of the table of blocks remembers its streams.
    known: Mutex<FxHashMap<usize, Arc<Adopted>>>,
    /// The pool's handle is gone, so a stream is retired as soon as it rests.
    is_closed: AtomicBool,
    pub(crate) pool: LazyPool,
}

/// One of the caller's streams, in one pool.
pub(crate) struct Adopted {
    handle: usize,
    stream: Stream,
    /// Its forms under tags, which may not outlast its references.
    tagged: Mutex<Vec<(Name, Stream)>>,
    /// How many references there are. `None` once it is retired.
    refs: Mutex<Option<usize>>,
    /// The caller has retained it, which counts as one of `refs`. It changes under `known`'s lock.
    is_retained: AtomicBool,
    streams: Arc<Streams>,
}

/// Keeps a stream from resting. Drop it before the call that ends the caller's promise returns. The
/// last one calls the driver and may drop the pool, so it must not go while the table is locked.
pub(crate) struct StreamRef(Arc<Adopted>);

impl Streams {
    pub(crate) fn new(pool: LazyPool) -> Arc<Self> {
        Arc::new(Self { known: Mutex::default(), is_closed: AtomicBool::new(false), pool })
    }

    /// # Safety
    /// `raw` must be null, or a stream that outlives the result.
    pub(crate) unsafe fn acquire(self: &Arc<Self>, raw: *mut c_void) -> Outcome<StreamRef> {
        let (pool, handle) = (self.pool.open()?, handle_of(raw));
        let mut known = self.lock();
        if let Some(adopted) = known.get(&handle)
            // SAFETY: passed on to the caller.
            && let Some(stream) = unsafe { Arc::clone(adopted).acquire() }?
        {
            return Ok(stream);
        }
        known.remove(&handle);
        // With many streams only some new ones count the resting, so the average cost stays flat.
        let counts = known.len().is_multiple_of((known.len() / MAX_RESTING).next_power_of_two());
        if counts && known.values().filter(|it| it.is_resting()).count() >= MAX_RESTING {
            known.retain(|_, it| !it.retire_if_resting());
        }
        let is_retained = handle <= LEGACY && !self.is_closed.load(Relaxed);
        let adopted = Arc::new(Adopted {
            handle,
            // SAFETY: the stream is valid until the last reference goes, and rests from then on.
            stream: unsafe { pool.adopt_stream(raw) }?,
            tagged: Mutex::default(),
            refs: Mutex::new(Some(1 + usize::from(is_retained))),
            is_retained: AtomicBool::new(is_retained),
            streams: Arc::clone(self),
        });
        known.insert(handle, Arc::clone(&adopted));
        Ok(StreamRef(adopted))
    }

    /// Keeps the stream from resting until it is released.
    pub(crate) fn retain(&self, stream: &StreamRef) {
        let _known = self.lock();
        if !stream.0.is_retained.swap(true, Relaxed) {
            stream.0.add_reference();
        }
    }

    /// Gives up the reference to a stream that was retained. The table of blocks may have more.
    pub(crate) fn release(&self, raw: *mut c_void) -> Option<StreamRef> {
        self.lock().get(&handle_of(raw)).filter(|_| raw.addr() > LEGACY)?.release()
    }

    /// Releases every stream, and retires each now or when it comes to rest.
    pub(crate) fn close(&self) -> Vec<StreamRef> {
        let mut known = self.lock();
        self.is_closed.store(true, Relaxed);
        known.retain(|_, it| !it.retire_if_resting());
        known.values().filter_map(Adopted::release).collect()
    }

    /// Releases every stream and forgets its handle, once their context has ended.
    pub(crate) fn forget_all(&self) -> Vec<StreamRef> {
        self.lock().drain().filter_map(|(_, it)| it.release()).collect()
    }

    fn lock(&self) -> MutexGuard<'_, FxHashMap<usize, Arc<Adopted>>> {
        self.known.lock().unpoisoned()
    }
}

impl Adopted {
    /// `None` if it is retired, as it is from now on if its handle has gone to another stream.
    ///
    /// # Safety
    /// The handle names a stream that outlives the result.
    pub(crate) unsafe fn acquire(self: Arc<Self>) -> Outcome<Option<StreamRef>> {
        let mut refs = self.refs.lock().unpoisoned();
        // SAFETY: passed on to the caller.
        if *refs == Some(0) && !unsafe { self.stream.resume() }? {
            self.retire(&mut refs);
        }
        let Some(count) = &mut *refs else { return Ok(None) };
        *count += 1;
        drop(refs);
        Ok(Some(StreamRef(self)))
    }

    /// A block from the stream's caches, which takes no reference.
    ///
    /// # Safety
    /// The handle names a stream until this returns.
    pub(crate) unsafe fn alloc_cached(
        &self,
        size: usize,
        alignment: usize,
    ) -> Option<DeviceBuffer<u8>> {
        // SAFETY: passed on to the caller.
        unsafe { self.stream.alloc_cached(size, alignment) }
    }

    /// All streams of its pool.
    #[inline]
    pub(crate) fn streams(&self) -> &Arc<Streams> {
        &self.streams
    }

    #[inline]
    pub(crate) fn handle(&self) -> usize {
        self.handle
    }

    /// Whether the caller has retained the stream.
    #[inline]
    pub(crate) fn is_retained(&self) -> bool {
        self.is_retained.load(Relaxed)
    }

    /// Whether the handle is valid with no block on it: it is retained, or a default stream.
    #[inline]
    pub(crate) fn lasts(&self) -> bool {
        // Only the number of a thread's default stream has its top bit set.
        self.is_retained() || self.handle.cast_signed() < 0
    }

    /// Runs `step` with the stream, under this thread's tag. The caller has a reference.
    #[inline(always)]
    pub(crate) fn with_tag<T>(
        &self,
        step: impl FnOnce(&Stream) -> vmpool::Result<T>,
    ) -> vmpool::Result<T> {
        match current_tag() {
            None => step(&self.stream),
            Some(name) => self.under(name, step),
        }
    }

    #[cold]
    #[inline(never)]
    fn under<T>(
        &self,
        name: Name,
        step: impl FnOnce(&Stream) -> vmpool::Result<T>,
    ) -> vmpool::Result<T> {
        let mut tagged = self.tagged.lock().unpoisoned();
        let stream = match tagged.iter().find(|it| it.0 == name) {
            Some((_, known)) => known.clone(),
            None => {
                let new = self.stream.pool()?.tag(name.text)?.stream(&self.stream)?;
                tagged.push((name, new.clone()));
                new
            }
        };
        drop(tagged);
        step(&stream)
    }

    /// The caller has one already.
    fn add_reference(&self) {
        self.refs.lock().unpoisoned().iter_mut().for_each(|count| *count += 1);
    }

    /// Hands over the reference that stood for its being retained, if it was.
    fn release(self: &Arc<Self>) -> Option<StreamRef> {
        self.is_retained.swap(false, Relaxed).then(|| StreamRef(Arc::clone(self)))
    }

    fn is_resting(&self) -> bool {
        matches!(*self.refs.lock().unpoisoned(), None | Some(0))
    }

    /// Says whether it is retired now.
    fn retire_if_resting(&self) -> bool {
        let mut refs = self.refs.lock().unpoisoned();
        if *refs == Some(0) {
            self.retire(&mut refs);
        }
        refs.is_none()
    }

    fn retire(&self, refs: &mut Option<usize>) {
        self.stream.retire();
        *refs = None;
    }
}

impl StreamRef {
    #[inline]
    pub(crate) fn get(&self) -> &Stream {
        &self.0.stream
    }

    /// A way back to the stream that keeps nothing alive.
    pub(crate) fn downgrade(&self) -> Weak<Adopted> {
        Arc::downgrade(&self.0)
    }

    pub(crate) fn refers_to(&self, adopted: &Weak<Adopted>) -> bool {
        Arc::as_ptr(&self.0) == adopted.as_ptr()
    }

    /// Adds a reference to `list`, unless that has one to this stream.
    pub(crate) fn add_to(&self, list: &mut Vec<Self>) {
        if !list.iter().any(|other| Arc::ptr_eq(&other.0, &self.0)) {
            list.push(self.clone());
        }
    }
}

impl Deref for StreamRef {
    type Target = Adopted;

    #[inline]
    fn deref(&self) -> &Adopted {
        &self.0
    }
}

impl Clone for StreamRef {
    fn clone(&self) -> Self {
        self.0.add_reference();
        Self(Arc::clone(&self.0))
    }
}

impl Drop for StreamRef {
    #[inline(never)]
    fn drop(&mut self) {
        let Adopted { handle, stream, tagged, refs, streams, .. } = &*self.0;
        let mut refs = refs.lock().unpoisoned();
        *refs = refs.map(|count| count - 1);
        if *refs != Some(0) {
            return;
        }
        tagged.lock().unpoisoned().clear();
        // SAFETY: only references give out the stream. All of its memory has one but for detached
        // blocks, which make only the calls that a rest allows, and C has no debug mode.
        unsafe { stream.rest() };
        drop(refs);
        // A `close` that found this stream still in use set the flag before it took the lock above.
        if streams.is_closed.load(Relaxed)
            && let Entry::Occupied(known) = streams.lock().entry(*handle)
            && known.get().retire_if_resting()
        {
            known.remove();
        }
    }
}
