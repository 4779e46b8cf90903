//! From one stream to the others of its pool, for a library that names a stream by its handle.

use std::sync::Arc;

use super::state::Stream;
use crate::driver::StreamHandle;
use crate::error::Result;
use crate::stream::{RawStream, StreamKey};

impl Stream {
    /// The pool's stream for `handle`, if the pool can count on that handle staying valid: it has
    /// a keeper, or is a default stream.
    pub(crate) fn sibling(&self, handle: StreamHandle) -> Result<Option<Self>> {
        let shared = &self.state().shared;
        if !handle.is_default() {
            let is_kept = |raw: &RawStream| raw.keeper().is_some();
            return Ok(Self::find(shared, &shared.heap.enter()?, StreamKey::of(handle), is_kept));
        }
        let handle = if handle == StreamHandle::LEGACY { StreamHandle(0) } else { handle };
        // SAFETY: a default stream lives as long as the context.
        let adopt = || unsafe { RawStream::adopt(&shared.device, handle, None) }.map(Arc::new);
        let stream = Self::find_or_open(shared, StreamKey::of(handle), |_| true, adopt)?;
        stream.as_raw();
        Ok(Some(stream))
    }

    /// A stream to record in place of a stream that may be gone before its work is done.
    pub(crate) fn stand_in(&self) -> Result<Self> {
        let create = || {
            let mut raw = RawStream::create(&self.state().shared.device)?;
            raw.is_stand_in = true;
            Ok(Arc::new(raw))
        };
        Self::find_or_open(&self.state().shared, StreamKey::StandIn, |_| true, create)
    }
}
