//! What must hold before chunks are taken from under live blocks.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::moves::Placed;
use crate::driver::{Chunk, Mapping};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, HeapGuard};
use crate::ipc;
use crate::small::Drain;
use crate::span::Span;
use crate::stream::Timeout;

/// Waits until no work is queued anywhere and no job is under way, and releases all that is wholly
/// free. False if the whole pool is asleep.
pub(super) fn come_to_rest(heap: &mut HeapGuard<'_>) -> Result<bool> {
    heap.settings.check_can_move()?;
    let device = Arc::clone(&heap.device);
    if !device.is_asleep() {
        if heap.streams.is_any_capturing()? {
            let message = "cannot compact or sleep during a capture";
            return Err(Error::new(ErrorKind::Capturing, message));
        }
        heap.unlocked(|| device.synchronize())?;
        heap.release_all(Timeout::Never)?;
    }
    heap.wait_for_jobs(|heap| heap.jobs > 0);
    // Lists that other threads have filled meanwhile would hand out blocks with no check.
    heap.drain_some(Drain::All, usize::MAX);
    Ok(!device.is_asleep())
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
