//! Counts the exported blocks, whose chunks must stay as they are.

use std::sync::Arc;

use super::deferred::DeferredFree;
use super::state::Heap;
use crate::driver::{Chunk, Mapping};
use crate::error::{Error, ErrorKind, Result};
use crate::ipc;
use crate::span::Span;

impl Heap {
    /// Gives the chunks under a live block, and its offset in the first. Drop them before
    /// [`end_export`](Self::end_export), since breaking a chunk waits for its last owner.
    pub fn begin_export(&mut self, block: Span) -> Result<(Vec<Arc<Chunk>>, usize)> {
        ipc::check_support(&self.device)?;
        self.check_awake()?;
        let first = self.pages.around(block.start).filter(|_| block.len > 0);
        let first = first.ok_or_else(|| Error::invalid("an empty buffer cannot be exported"))?;
        let under = || self.pages.within(Span::between(first.span.start, block.end()));
        if under().any(Mapping::is_overflow) {
            let message = "a buffer that has overflowed to host memory cannot be exported: \
                           export a copy, made when the card has room";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.exports += 1;
        Ok((under().filter_map(Mapping::chunk).cloned().collect(), block.start - first.span.start))
    }

    /// `parked` is the block's free, if that came before its last importer was done.
    pub fn end_export(&mut self, parked: Option<DeferredFree>) {
        self.exports -= 1;
        parked.into_iter().for_each(|free| self.unpark(free));
    }

    pub(super) fn check_no_exports(&self) -> Result<()> {
        if self.exports == 0 {
            return Ok(());
        }
        let message = format!("cannot compact or sleep with blocks exported ({})", self.exports);
        Err(Error::new(ErrorKind::Exported, message))
    }
}
