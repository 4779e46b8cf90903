//! A tag's name, and whether it sleeps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, Ordering::Relaxed};

use crate::driver::TagId;
use crate::error::{Error, ErrorKind, Result};

/// Its flags change only under the heap's lock. Copies and fills read them with no lock.
#[derive(Default)]
pub(crate) struct TagState {
    pub id: TagId,
    pub name: String,
    is_asleep: AtomicBool,
    is_moving: AtomicBool,
    changes: AtomicUsize,
}

/// While it lives, a thread is working on a tag's memory with the heap unlocked, and the tag does not
/// begin to sleep.
pub(crate) struct Change(Arc<TagState>);

impl Drop for Change {
    fn drop(&mut self) {
        self.0.changes.fetch_sub(1, Ordering::Release);
    }
}

impl TagState {
    pub fn new(id: TagId, name: &str) -> Self {
        Self { id, name: name.to_owned(), ..Self::default() }
    }

    /// From the start of a sleep to the end of its wake.
    pub fn is_asleep(&self) -> bool {
        self.is_asleep.load(Relaxed)
    }

    /// Whether its chunks are on their way to the host or back. None may be given up meanwhile.
    pub fn is_moving(&self) -> bool {
        self.is_moving.load(Relaxed)
    }

    /// Call under the heap's lock.
    pub fn begin_change(self: &Arc<Self>) -> Change {
        self.changes.fetch_add(1, Relaxed);
        Change(Arc::clone(self))
    }

    pub fn is_changing(&self) -> bool {
        self.changes.load(Ordering::Acquire) > 0
    }

    pub fn begin_move(&self) {
        self.is_asleep.store(true, Relaxed);
        self.is_moving.store(true, Relaxed);
    }

    pub fn end_move(&self, is_asleep: bool) {
        self.is_moving.store(false, Relaxed);
        self.is_asleep.store(is_asleep, Relaxed);
    }

    pub fn check_awake(&self) -> Result<()> {
        let message = || format!("the tag {:?} is asleep: wake it first", self.name);
        if self.is_asleep() { Err(Error::new(ErrorKind::Asleep, message())) } else { Ok(()) }
    }
}
