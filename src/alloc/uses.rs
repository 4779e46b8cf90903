//! Who else has used a block: streams other than its own, and other processes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use once_cell::race::OnceBox;

use super::state::{Graph, Stream};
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
    /// Keeps a stream going that the program can queue work on with no handle of ours. Any other
    /// leaves a last fence when it ends.
    hold: Option<Arc<Stream>>,
}

impl RecordedStream {
    fn wait_on_host(&self) -> Result<()> {
        if self.timeline.wait_on_host_for_user()? { Ok(()) } else { Err(in_capture()) }
    }

    /// Whether the stream has ended, and all of its work has passed.
    fn is_over(&self) -> bool {
        let timeline = &self.timeline;
        timeline.is_detached() && timeline.poll().is_ok_and(|passed| timeline.now() <= passed)
    }
}

/// One word, and no allocation, for a block that only its own stream uses.
#[derive(Default)]
pub(crate) struct StreamUses(OnceBox<Recorded>);

#[derive(Default)]
struct Recorded {
    /// By the stream's number in its pool, which gives a steady order, and its timeline's address.
    streams: Mutex<BTreeMap<(Owner, usize), RecordedStream>>,
    /// How many streams were left when those that had ended were last removed.
    after_pruning: AtomicUsize,
    export: Mutex<Option<Export>>,
    /// Why no work may be queued on the memory.
    refusal: OnceLock<Error>,
    /// The graph memory whose scope is on the stream that the coming free has named.
    scope: Mutex<Option<Arc<Graph>>>,
}

impl Recorded {
    /// Forgets the streams that are over.
    fn prune(&self) {
        let mut streams = self.streams.lock().unpoisoned();
        let holds = streams.values_mut().filter_map(|it| it.hold.take_if(|it| it.is_abandoned()));
        let holds: Vec<_> = holds.collect();
        // Ending a stream takes the heap's lock.
        drop(streams);
        drop(holds);
        let mut streams = self.streams.lock().unpoisoned();
        streams.retain(|_, stream| !stream.is_over());
        self.after_pruning.store(streams.len(), Relaxed);
    }
}

impl StreamUses {
    /// Makes all later work on the memory fail with `error`.
    pub fn refuse(&self, error: Error) {
        self.0.get_or_init(Box::default).refusal.get_or_init(|| error);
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

    pub(super) fn set_scope(&self, graph: Arc<Graph>) {
        *self.0.get_or_init(Box::default).scope.lock().unpoisoned() = Some(graph);
    }

    pub(super) fn take_scope(&self) -> Option<Arc<Graph>> {
        self.0.get()?.scope.lock().unpoisoned().take()
    }

    pub fn add(&self, stream: &Stream) {
        let (stream, state) = (stream.base(), stream.base().state());
        let is_captured = matches!(state.raw.is_capturing(), Ok(true));
        let hold = state.raw.outlives_handles().then(|| stream.shared_handle());
        self.admit(RecordedStream {
            name: state.shared.observers.name(state.owner),
            timeline: Arc::clone(&state.timeline),
            epoch: if is_captured { 0 } else { state.timeline.now() },
            hold,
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
        self.0.get().inspect(|recorded| recorded.prune());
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
        self.check_refusal()?;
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

    pub fn check_refusal(&self) -> Result<()> {
        self.0.get().and_then(|it| it.refusal.get().cloned()).map_or(Ok(()), Err)
    }

    fn admit(&self, user: RecordedStream) {
        let recorded = self.0.get_or_init(Box::default);
        let mut streams = recorded.streams.lock().unpoisoned();
        let key = (user.name.owner, Arc::as_ptr(&user.timeline).addr());
        let known = streams.entry(key).or_insert_with(|| user.clone());
        known.epoch = known.epoch.max(user.epoch);
        known.hold = known.hold.take().or(user.hold);
        // Only as the count doubles, so that a block with many live streams pays little for each.
        let is_due = streams.len() > 2 * recorded.after_pruning.load(Relaxed) + 1;
        drop(streams);
        if is_due {
            recorded.prune();
        }
    }

    fn list(&self) -> Vec<RecordedStream> {
        let Some(uses) = self.0.get() else { return Vec::new() };
        uses.streams.lock().unpoisoned().values().cloned().collect()
    }
}

fn in_capture() -> Error {
    Error::new(ErrorKind::Capturing, "a stream that has used this memory is in a capture")
}
