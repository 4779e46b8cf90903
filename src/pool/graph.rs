//! Memory for CUDA graphs, which replay the addresses that they captured.

use std::fmt;
use std::sync::Arc;

use crate::alloc::{Graph, Shared, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::ipc::Imports;
use crate::small::Drain;
use crate::span::MAX_LEN;
use crate::sync::Unpoisoned;

/// Keeps the memory of captured graphs mapped, and away from everyone else.
///
/// Open a [`scope`](Self::scope) on each stream of a capture, and keep this value for as long as
/// the graph may run. Graphs that never run at the same time can share one, and then reuse each
/// other's freed memory. Within a capture, a stream also reuses what another had freed when it
/// [waited for](Stream::wait_for) that one.
///
/// Each block has the [tag](crate::Tag) of the stream that asks for it, and so does its memory once
/// it has been freed here.
///
/// Dropping it frees each scope's memory in the order of that scope's stream. So a replay must be
/// over by then, or each of those streams must run it or [wait for](Stream::wait_for) it. Buffers that
/// are still alive stay so.
///
/// ```
/// # use vmpool::{Pool, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let memory = pool.graph_memory();
/// let scope = memory.scope(pool.stream())?;
/// // Begin the capture.
/// let temporary = pool.stream().alloc_zeros::<u8>(4 << 20)?;
/// drop(temporary);
/// // End the capture.
/// drop(scope);
/// assert_eq!(pool.stats().reserved, 4 << 20);
/// # Ok::<(), vmpool::Error>(())
/// ```
pub struct GraphMemory(Arc<Graph>);

/// While it lives, a stream allocates from a [`GraphMemory`], which also takes over any older
/// buffer of that stream that is dropped.
#[must_use = "the scope ends when this is dropped"]
pub struct CaptureScope {
    stream: Stream,
    /// Dropped once the scope has ended, since the blocks that it keeps look for a scope.
    _graph: Arc<Graph>,
}

impl GraphMemory {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self(Arc::new(Graph::new(shared)))
    }

    /// Serves `stream`'s allocations from this memory until the result is dropped.
    ///
    /// It may be opened before or during a capture. Opened before, it can draw on what the stream
    /// has freed earlier. A stream has one scope at a time.
    ///
    /// If other threads use the pool, open it first, on the thread that begins and ends the
    /// capture. The pool then records no fence on the stream for those threads, so they cannot
    /// have what it frees meanwhile. They must not use the stream, or buffers allocated on it, at
    /// the moments when the capture begins and ends, and they wait for no kernel that is launched
    /// in the scope.
    pub fn scope(&self, stream: &Stream) -> Result<CaptureScope> {
        let (stream, graph) = (stream.base(), &self.0);
        let parent = stream.state();
        self.admit(stream)?;
        // First, since this may wait for the GPU, and drops take the locks below.
        let _opening = parent.shared.device.opening_scope.write().unpoisoned();
        let mut scope = parent.scope.lock().unpoisoned();
        if scope.is_some() {
            return Err(Error::new(ErrorKind::Capturing, "the stream already has a capture scope"));
        }
        parent.set_scope(&mut scope, Some(Arc::clone(graph)));
        // Under the heap's lock, which is where other threads make this stream wait.
        let mut heap = parent.shared.heap.lock();
        // So that the fence covers the small blocks that were freed too, and what tags have freed.
        heap.drain(parent.owner, Drain::All);
        heap.take_from_other_tags(parent.owner, MAX_LEN);
        let fenced = parent.timeline.claim(&parent.raw);
        drop((heap, scope));
        let scope = CaptureScope { stream: stream.clone(), _graph: Arc::clone(graph) };
        fenced.map(|_| scope)
    }

    /// The private stream through which `stream` allocates here.
    pub(crate) fn private_stream(&self, stream: &Stream) -> Result<Stream> {
        self.admit(stream).map(|()| self.0.private_stream(stream))
    }

    fn admit(&self, stream: &Stream) -> Result<()> {
        let state = stream.state();
        state.born.check()?;
        match Arc::ptr_eq(&state.shared, &self.0.shared) {
            true => Ok(()),
            false => Err(Error::invalid("the stream belongs to another pool")),
        }
    }
}

impl Drop for CaptureScope {
    fn drop(&mut self) {
        let state = self.stream.state();
        if state.born.is_current() {
            let mut scope = state.scope.lock().unpoisoned();
            let ended = state.set_scope(&mut scope, None);
            state.raw.release();
            ended.inspect(|graph| graph.forget_waits(&self.stream));
            drop(scope);
            Imports::unmap_ended_or_report(&state.shared.heap);
        }
    }
}

impl fmt::Debug for CaptureScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CaptureScope").field(&self.stream).finish()
    }
}

impl fmt::Debug for GraphMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphMemory").finish_non_exhaustive()
    }
}
