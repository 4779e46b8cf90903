//! Streams that their owner may destroy between two calls, and the buffers that outlive them.
//!
//! All of this is for the C interface, and none of it is part of the stable API.

use std::ffi::c_void;

use super::device::DeviceBuffer;
use crate::alloc::{Block, Shape, Stream};
use crate::error::Result;

#[doc(hidden)]
impl Stream {
    /// Lets the caller destroy an [adopted](crate::Pool::adopt_stream) stream while this value, and
    /// the stream's caches, live on. It records one event, behind which other streams can have that
    /// memory.
    ///
    /// # Safety
    /// No vector, tagged form, reservation or graph memory of this stream is alive. Until
    /// [`resume`](Self::resume) gives true, this value and its clones are only dropped, resumed, retired or
    /// given to [`alloc_cached`](Self::alloc_cached). Its buffers, of which the debug mode allows
    /// none, only record streams, renew the event or are dropped.
    pub unsafe fn rest(&self) {
        let state = self.state();
        if state.born.is_current() && state.raw.is_borrowed() {
            state.timeline.rest();
        }
    }

    /// Ends a [`rest`](Self::rest). False if the handle has gone to another stream, or if a capture
    /// makes it impossible to tell: adopt the handle afresh.
    ///
    /// # Safety
    /// The handle names a live stream, on the terms of [`adopt_stream`](crate::Pool::adopt_stream).
    pub unsafe fn resume(&self) -> Result<bool> {
        self.state().born.check()?;
        self.state().timeline.resume()
    }

    /// Makes a rest last for good, before the handle is adopted afresh.
    pub fn retire(&self) {
        if self.state().born.is_current() {
            self.state().timeline.retire();
        }
    }

    /// Allocates from the memory that is ready for this stream, which queues nothing there and so
    /// need not end a rest. `None` if there is none, or if the handle may name another stream.
    ///
    /// # Safety
    /// The handle names a live stream until this returns.
    pub unsafe fn alloc_cached(&self, len: usize, align: usize) -> Option<DeviceBuffer<u8>> {
        let (state, shape) = (self.state(), Shape::of::<u8>(len, align).ok()?);
        let block =
            (state.is_plain() && state.timeline.is_named()).then(|| Block::cached(self, shape));
        Some(DeviceBuffer::new(block??, len))
    }

    /// Whether a graph memory serves its allocations now.
    pub fn has_scope(&self) -> bool {
        self.state().scope().is_some()
    }

    /// Refuses `what` if the stream is in a capture.
    pub fn refuse_in_capture(&self, what: &str) -> Result<()> {
        self.state().born.check()?;
        self.state().raw.refuse_in_capture(what)
    }
}

#[doc(hidden)]
impl DeviceBuffer<u8> {
    /// Makes the drop that follows a free on `stream`, even while the memory sleeps.
    pub fn record_free_on(&self, stream: &Stream) -> Result<()> {
        stream.state().born.check()?;
        self.block.join_scope_of(stream).map(|()| self.view().add_user(stream))
    }

    /// The same for the buffer's own stream, with no end to its rest: it records the rest's event
    /// again. It does nothing and gives false unless `handle` surely names that stream.
    ///
    /// # Safety
    /// `handle` names a live stream until this returns.
    pub unsafe fn try_record_free_on_own(&self, handle: *mut c_void) -> bool {
        let state = self.block.state();
        let may_be_own = state.raw.is_borrowed() && state.raw.handle().as_raw() == handle;
        may_be_own && state.is_plain() && state.timeline.renew_rest()
    }
}
