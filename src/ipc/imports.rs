//! Other processes' blocks that are mapped here, and the moment to unmap those that have ended.

use std::mem;
use std::sync::Arc;

use slab::Slab;

use super::transport::Imported;
use crate::driver::Code;
use crate::error::Result;
use crate::heap::{Feature, FeatureId, Heap, HeapGuard};
use crate::stream::{Mark, Timeout};

#[derive(Default)]
pub(crate) struct Imports {
    live: Slab<Arc<Imported>>,
    /// Given up by their users, though queued work may still reach them.
    ended: Vec<Ended>,
}

struct Ended {
    memory: Arc<Imported>,
    /// The work of its recorded streams, which may be of other contexts.
    marks: Vec<Mark>,
}

impl Feature<Heap> for Imports {
    const ID: FeatureId = FeatureId::Imports;
}

impl Imports {
    /// Returns the key that ends it.
    pub fn add(&mut self, memory: Imported) -> usize {
        self.live.insert(Arc::new(memory))
    }

    pub fn end(&mut self, key: usize, marks: Vec<Mark>) {
        self.ended.extend(self.live.try_remove(key).map(|memory| Ended { memory, marks }));
    }

    pub fn live(&self) -> Vec<Arc<Imported>> {
        self.live.iter().map(|(_, memory)| Arc::clone(memory)).collect()
    }

    /// Waits for the whole context and unmaps the ended ones. That would ruin a capture, so during
    /// one, or if the wait fails, they stay for the next call.
    pub fn unmap_ended(heap: &mut HeapGuard<'_>) -> Result<()> {
        let has_scope = || heap.streams.iter().flat_map(|it| &it.raw).any(|it| it.has_capturer());
        let has_none = heap.features.get::<Self>().ended.is_empty();
        if has_none || has_scope() || heap.streams.is_any_capturing()? {
            return Ok(());
        }
        let device = Arc::clone(&heap.device);
        let Ok(_no_scope_opens) = device.opening_scope.try_read() else { return Ok(()) };
        let mut ended = mem::take(&mut heap.features.get_mut::<Self>().ended);
        let outcome = heap.unlocked(|| unmap(&mut ended));
        heap.features.get_mut::<Self>().ended.append(&mut ended);
        outcome
    }
}

impl Drop for Imports {
    /// The last chance to unmap. What cannot be waited for is leaked.
    fn drop(&mut self) {
        _ = unmap(&mut self.ended).or_else(|_| unmap(&mut self.ended));
        if !self.ended.is_empty() {
            mem::forget(mem::take(&mut self.ended));
        }
    }
}

/// Waits for all work that could reach `ended`, and empties it unless that is impossible.
fn unmap(ended: &mut Vec<Ended>) -> Result<()> {
    let Some(first) = ended.first() else { return Ok(()) };
    let wait = || {
        for mark in ended.iter().flat_map(|it| &it.marks) {
            if !mark.wait_on_host(Timeout::Never)? {
                return Ok(false);
            }
        }
        // Kernels take plain addresses, on streams that the pool may never have seen.
        first.memory.device.synchronize().map(|()| true)
    };
    let outcome = wait();
    if outcome.clone().unwrap_or_else(|error| error.code().is_some_and(Code::is_fatal)) {
        ended.clear();
    }
    outcome.map(drop)
}
