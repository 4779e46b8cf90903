//! A tag's name, and whether it sleeps.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::driver::TagId;
use crate::error::{Error, ErrorKind, Result};

/// Its flags change only under the heap's lock. Copies and fills read them with no lock.
#[derive(Default)]
pub(crate) struct TagState {
    pub id: TagId,
    pub name: String,
    is_asleep: AtomicBool,
    is_moving: AtomicBool,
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
