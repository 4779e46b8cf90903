//! The list of other processes' blocks that are mapped here.

use std::mem;
use std::sync::Arc;

use slab::Slab;

use crate::driver::{Code, Device};
use crate::error::Result;
use crate::ipc::Imported;
use crate::stream::{Mark, Timeout};

#[derive(Default)]
pub(crate) struct Imports {
    live: Slab<Arc<Imported>>,
    /// Given up by their users, though queued work may still reach them.
    pub(super) ended: Vec<Ended>,
}

pub(super) struct Ended {
    _memory: Arc<Imported>,
    /// Its guests, which may be streams of other contexts.
    marks: Vec<Mark>,
}

impl Imports {
    /// Returns the key that ends it.
    pub fn add(&mut self, memory: Imported) -> usize {
        self.live.insert(Arc::new(memory))
    }

    pub fn end(&mut self, key: usize, marks: Vec<Mark>) {
        self.ended.extend(self.live.try_remove(key).map(|_memory| Ended { _memory, marks }));
    }

    pub(super) fn live(&self) -> Vec<Arc<Imported>> {
        self.live.iter().map(|(_, memory)| Arc::clone(memory)).collect()
    }

    /// The last chance to unmap. What cannot be waited for is leaked.
    pub(super) fn finish(&mut self, device: &Device) {
        _ = unmap(&mut self.ended, device).or_else(|_| unmap(&mut self.ended, device));
        if !self.ended.is_empty() {
            mem::forget(mem::take(&mut self.ended));
        }
    }
}

/// Waits for all work that could reach `ended`, and empties it unless that is impossible.
pub(super) fn unmap(ended: &mut Vec<Ended>, device: &Device) -> Result<()> {
    let wait = || {
        for mark in ended.iter().flat_map(|it| &it.marks) {
            if !mark.wait_on_host(Timeout::Never)? {
                return Ok(false);
            }
        }
        // Kernels take plain addresses, on streams that the pool may never have seen.
        device.synchronize().map(|()| true)
    };
    let outcome = if ended.is_empty() { Ok(false) } else { wait() };
    if outcome.clone().unwrap_or_else(|error| error.code().is_some_and(Code::is_fatal)) {
        ended.clear();
    }
    outcome.map(drop)
}
