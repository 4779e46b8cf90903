//! What must hold before chunks are taken from under live blocks.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::moves::Placed;
use crate::driver::{Chunk, Mapping};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Heap;
use crate::ipc;
use crate::span::Span;

/// Fails for a kind of pool that cannot move its chunks, and during a capture.
pub(super) fn check_can_begin(heap: &Heap) -> Result<()> {
    heap.settings.check_can_move()?;
    let refusal = || Error::new(ErrorKind::Capturing, "cannot compact or sleep during a capture");
    if heap.streams.is_any_capturing()? { Err(refusal()) } else { Ok(()) }
}

/// Fails if an importer has any of `chunks`, since it would not follow one that is replaced.
pub(super) fn check_not_imported(heap: &Heap, chunks: &[Placed<Chunk>]) -> Result<()> {
    let chunks: FxHashSet<_> = chunks.iter().map(|it| Arc::as_ptr(&it.chunk)).collect();
    let is_in_the_way = |block: &Span| {
        let under = heap.pages.around(block.start).into_iter().chain(heap.pages.within(*block));
        under.filter_map(Mapping::chunk).any(|it| chunks.contains(&Arc::as_ptr(it)))
    };
    let count = ipc::imported(heap).filter(is_in_the_way).count();
    let message = || format!("cannot compact or sleep while importers have blocks ({count})");
    if count == 0 { Ok(()) } else { Err(Error::new(ErrorKind::Exported, message())) }
}
