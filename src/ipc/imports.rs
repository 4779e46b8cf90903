//! Other processes' blocks that are mapped here, and the moment to unmap those that have ended.

use std::mem;
use std::sync::Arc;

use slab::Slab;

use super::transport::Imported;
use crate::driver::Code;
use crate::error::Result;
use crate::heap::{Feature, FeatureId, Heap, HeapGuard, HeapLock, LastWork};
use crate::stream::Mark;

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
        let is_capturing = || match heap.streams.is_any_capturing() {
            // A dead context has no capture, and its imports must still end.
            Err(error) if error.code().is_some_and(Code::is_fatal) => Ok(false),
            outcome => outcome,
        };
        let imports = heap.features.get::<Self>();
        if imports.ended.is_empty() || has_scope() || is_capturing()? {
            return Ok(());
        }
        let Some(work) = imports.last_work() else { return Ok(()) };
        let Ok(_no_scope_opens) = work.device.opening_scope.try_read() else { return Ok(()) };
        let mut ended = mem::take(&mut heap.features.get_mut::<Self>().ended);
        let outcome = heap.unlocked(|| work.wait().map(|has_passed| ended.retain(|_| !has_passed)));
        heap.features.get_mut::<Self>().ended.append(&mut ended);
        outcome
    }

    /// As [`unmap_ended`](Self::unmap_ended), for a drop.
    pub fn unmap_ended_or_report(heap: &HeapLock) {
        let heap = &mut heap.lock();
        Self::unmap_ended(heap).unwrap_or_else(|error| heap.device.report(error));
    }

    /// All that could reach the ended ones, if there are any.
    fn last_work(&self) -> Option<LastWork> {
        let device = Arc::clone(&self.ended.first()?.memory.device);
        let marks = self.ended.iter().flat_map(|it| it.marks.clone()).collect();
        // Kernels take plain addresses.
        Some(LastWork { device, marks, is_on_any_stream: true })
    }
}

impl Drop for Imports {
    fn drop(&mut self) {
        if let Some(work) = self.last_work() {
            work.then_drop(mem::take(&mut self.ended));
        }
    }
}
