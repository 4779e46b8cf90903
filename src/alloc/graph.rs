//! The private streams through which a graph memory allocates, and the order among them.

use std::ptr;
use std::sync::Arc;

use super::block::Block;
use super::state::{Graph, Shared, Stream};
use crate::error::{Error, ErrorKind, Result};
use crate::placement::Stamp;
use crate::stream::{Role, TagState};
use crate::sync::Unpoisoned;

impl Graph {
    pub fn new(shared: &Arc<Shared>) -> Self {
        let (streams, kept) = Default::default();
        Self { streams, kept, shared: Arc::clone(shared) }
    }

    /// The one through which `stream` allocates here. It has the same tag.
    pub fn private_stream(&self, stream: &Stream) -> Stream {
        self.stream_for(stream, stream.state().tag.as_ref())
    }

    /// Makes `wait`, by which `waiter` waits for `other`, and notes that it may then reuse what
    /// `other` has freed here.
    pub(super) fn follow(
        &self,
        waiter: &Stream,
        other: &Stream,
        wait: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let heap = &self.shared.heap;
        // Before the wait, so that it covers all the work that these stand for.
        let describe = |other: Stream| {
            let other = other.state();
            let waiter = self.stream_for(waiter, other.tag.as_ref()).state().owner;
            let earlier = heap.lock().streams.of(other.owner).follows.clone();
            (waiter, Stamp { owner: other.owner, epoch: other.timeline.close_epoch() }, earlier)
        };
        let waits: Vec<_> = self.streams_on(other).into_iter().map(describe).collect();
        wait()?;
        for (waiter, awaited, earlier) in waits {
            heap.lock().note_wait(waiter, awaited, earlier);
        }
        Ok(())
    }

    /// Call as a scope ends: the next capture on `stream` has waited for nothing yet.
    pub fn forget_waits(&self, stream: &Stream) {
        for own in self.streams_on(stream) {
            self.shared.heap.lock().streams.of(own.state().owner).follows.clear();
        }
    }

    pub(super) fn has_made(&self, block: &Block) -> bool {
        self.streams.lock().unpoisoned().iter().any(|it| ptr::eq(it.state(), block.state()))
    }

    fn streams_on(&self, stream: &Stream) -> Vec<Stream> {
        self.streams.lock().unpoisoned().iter().filter(|&it| it == stream).cloned().collect()
    }

    fn stream_for(&self, stream: &Stream, tag: Option<&Arc<TagState>>) -> Stream {
        let mut streams = self.streams.lock().unpoisoned();
        if let Some(known) = streams.iter().find(|&it| it == stream && it.state().has_tag(tag)) {
            return known.clone();
        }
        let own = stream.open_child(&mut self.shared.heap.lock(), Role::Graph, tag);
        own.state().timeline.set_frozen(true);
        streams.push(own.clone());
        own
    }
}

impl Block {
    /// Makes the coming free one on `stream`: if that has a scope, its graph memory keeps the block.
    pub fn join_scope_of(&self, stream: &Stream) -> Result<()> {
        let (ours, theirs) = (self.state(), stream.state());
        if !Arc::ptr_eq(&ours.shared, &theirs.shared) {
            return Err(Error::invalid("this memory and this stream belong to different pools"));
        }
        let Some(graph) = theirs.scope().filter(|graph| !graph.has_made(self)) else {
            return Ok(());
        };
        // It would keep the block's stream in use, which its owner may destroy after the free.
        if ours.parent.is_some() && ours.raw.is_borrowed() && !Arc::ptr_eq(&ours.raw, &theirs.raw) {
            let message = "a capture scope cannot take over what another stream has under a tag \
                           or in a graph memory: free it after the scope";
            return Err(Error::new(ErrorKind::Capturing, message));
        }
        self.uses.set_scope(graph);
        Ok(())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if !self.shared.born.is_current() {
            // A forked child must not be the one to drop the pool.
            return std::mem::forget(Arc::clone(&self.shared));
        }
        for stream in self.streams.get_mut().unpoisoned() {
            stream.state().timeline.set_frozen(false);
        }
    }
}
