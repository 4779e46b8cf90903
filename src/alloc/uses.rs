//! Who else has used a block: streams other than its own, and other processes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use once_cell::race::OnceBox;

use super::state::Stream;
use crate::driver::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::ipc::Export;
use crate::observe::{Observers, StreamName};
use crate::placement::{Epoch, Owner};
use crate::stream::{Mark, Timeline};
use crate::sync::Unpoisoned;

#[derive(Clone)]
struct RecordedStream {
    name: StreamName,
    timeline: Arc<Timeline>,
    /// When it was last given the memory outside a capture.
    epoch: Epoch,
    /// Keeps the stream going. A borrowed one may end first, and leaves a last fence when it does.
    _stream: Option<Stream>,
}

impl RecordedStream {
    fn wait_on_host(&self) -> Result<()> {
        if self.timeline.wait_on_host_for_user()? { Ok(()) } else { Err(in_capture()) }
    }
}

/// One word, and no allocation, for a block that only its own stream uses.
#[derive(Default)]
pub(crate) struct StreamUses(OnceBox<Recorded>);

#[derive(Default)]
struct Recorded {
    /// By the stream's number in its pool, which gives a steady order, and its timeline's address.
    streams: Mutex<BTreeMap<(Owner, usize), RecordedStream>>,
    export: Mutex<Option<Export>>,
    /// Why no work may be queued on the memory.
    refusal: Option<Error>,
}

impl StreamUses {
    /// For a view that could not be made: all work on it fails with `error`.
    pub fn refusing(error: Error) -> Self {
        let uses = Self::default();
        uses.0.get_or_init(|| Box::new(Recorded { refusal: Some(error), ..Recorded::default() }));
        uses
    }

    #[inline]
    pub fn is_unused(&self) -> bool {
        self.0.get().is_none()
    }

    /// The place for the block's export. From now on its free takes the slow path.
    pub(super) fn export(&self) -> MutexGuard<'_, Option<Export>> {
        self.0.get_or_init(Box::default).export.lock().unpoisoned()
    }

    pub fn is_exported(&self) -> bool {
        !self.is_unused() && self.export().is_some()
    }

    /// Makes the block's ticket void, if it has one.
    pub(super) fn void_ticket(&self) {
        if let Some(recorded) = self.0.get() {
            recorded.export.lock().unpoisoned().iter_mut().for_each(Export::void_ticket);
        }
    }

    pub(super) fn take_export(&self) -> Option<Export> {
        self.0.get()?.export.lock().unpoisoned().take()
    }

    pub fn add(&self, stream: &Stream) {
        let (stream, state) = (stream.base(), stream.base().state());
        let is_captured = matches!(state.raw.is_capturing(), Ok(true));
        let _stream = (!state.raw.is_borrowed()).then(|| stream.clone());
        self.admit(RecordedStream {
            name: state.shared.observers.name(state.owner),
            timeline: Arc::clone(&state.timeline),
            epoch: if is_captured { 0 } else { state.timeline.now() },
            _stream,
        });
    }

    pub fn add_all(&self, others: &Self) {
        others.list().into_iter().for_each(|user| self.admit(user));
    }

    /// Tells `observers` that these streams have used the block that holds `address`.
    pub fn show(&self, observers: &Observers, address: Address) {
        if let Some(uses) = self.0.get().filter(|_| observers.any()) {
            uses.streams
                .lock()
                .unpoisoned()
                .values()
                .for_each(|it| observers.used(address, it.name));
        }
    }

    /// Makes `stream` wait for what every recorded stream has queued so far. Says whether that could be
    /// done for captured work too. Any other that it would miss is an error.
    pub fn try_wait_on_gpu(&self, stream: &Stream) -> Result<bool> {
        self.check_refusal()?;
        let raw = &stream.state().raw;
        self.list().iter().try_fold(true, |all, user| {
            Ok(user.timeline.wait_on_gpu_for_all(raw, user.epoch)? && all)
        })
    }

    /// As [`try_wait_on_gpu`](Self::try_wait_on_gpu), for when memory is about to go and no stream may be missed.
    pub fn wait_on_gpu(&self, stream: &Stream) -> Result<()> {
        if self.try_wait_on_gpu(stream)? { Ok(()) } else { Err(in_capture()) }
    }

    /// Blocks until every recorded stream's work is done.
    #[cfg(feature = "cudarc")]
    pub fn wait_on_host(&self) -> Result<()> {
        self.check_refusal()?;
        self.list().iter().try_for_each(RecordedStream::wait_on_host)
    }

    /// Blocks until every recorded stream's work is done, and then forgets them.
    pub fn wait_on_host_and_forget(&self) -> Result<()> {
        let Some(uses) = self.0.get() else { return Ok(()) };
        // Held throughout, so that a second thread cannot find the list empty too early.
        let mut uses = uses.streams.lock().unpoisoned();
        uses.values().try_for_each(RecordedStream::wait_on_host)?;
        uses.clear();
        Ok(())
    }

    /// Forgets the streams, and gives the point that each has reached. Their fences are recorded
    /// at once, since a later one would wait for later work too.
    pub fn leave(&mut self) -> Vec<Mark> {
        std::mem::take(self).list().iter().map(|user| user.timeline.fenced_mark()).collect()
    }

    fn check_refusal(&self) -> Result<()> {
        self.0.get().and_then(|it| it.refusal.clone()).map_or(Ok(()), Err)
    }

    fn admit(&self, user: RecordedStream) {
        let mut uses = self.0.get_or_init(Box::default).streams.lock().unpoisoned();
        let key = (user.name.owner, Arc::as_ptr(&user.timeline).addr());
        let epoch = user.epoch;
        let known = uses.entry(key).or_insert(user);
        known.epoch = known.epoch.max(epoch);
    }

    fn list(&self) -> Vec<RecordedStream> {
        let Some(uses) = self.0.get() else { return Vec::new() };
        uses.streams.lock().unpoisoned().values().cloned().collect()
    }
}

fn in_capture() -> Error {
    Error::new(ErrorKind::Capturing, "a stream that has used this memory is in a capture")
}
