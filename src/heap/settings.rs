//! What the builder has settled about a pool's memory.

use crate::driver::MemoryKind;
use crate::error::{Error, ErrorKind, Result};

#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub kind: MemoryKind,
    pub granule: usize,
    pub max_chunk: usize,
    pub limit: usize,
    pub headroom: usize,
    /// The most host memory that may stand in for the card's, in whole granules.
    pub overflow: usize,
    /// All memory is taken at the start, and no call to create or map any is made after.
    pub is_fixed: bool,
    /// The pool may compact before it reports that memory has run out.
    pub may_compact: bool,
}

impl Settings {
    pub fn can_remap(&self) -> bool {
        self.kind != MemoryKind::Managed && !self.is_fixed
    }

    /// Libraries cannot overflow, so a pool that can leaves them some of the card unless told how much.
    pub fn leaves_room_for_libraries(&self) -> bool {
        self.overflow > 0 && self.headroom == 0
    }

    /// Fails unless chunks can be taken away and brought back, as sleep and compaction do.
    pub fn check_can_move(&self) -> Result<()> {
        if self.kind == MemoryKind::Device && !self.is_fixed {
            return Ok(());
        }
        let message = "only a pool of device memory that is not fixed can compact or sleep";
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}
