//! The figures and the advice in an out-of-memory error.

use super::stats::Stats;
use crate::error::{Error, ErrorKind};
use crate::heap::Heap;
use crate::placement::Owner;
use crate::span::round_down;

/// The largest request that the free memory and the room would serve, in whole granules.
fn would_fit(heap: &Heap) -> usize {
    let (granule, room) = (heap.settings.granule, heap.budget.room());
    let public = heap.streams.iter().filter(|it| it.is_public()).map(|it| it.owner);
    let owners = public.chain([Owner::ANYONE]);
    let bytes = if heap.settings.can_remap() {
        let mut free = Stats::default();
        owners.chain([Owner::SLABS]).for_each(|it| free.add_free(heap, it));
        room.saturating_add(free.cached + free.waiting + heap.usage().spare)
    } else {
        let ranges = owners.flat_map(|it| heap.space.ranges.at_least(it, granule));
        ranges.map(|free| free.span.len).fold(room, usize::max)
    };
    round_down(bytes, granule)
}

/// Adds the pool's figures to an out-of-memory error.
#[cold]
pub(crate) fn explain(heap: &Heap, mut error: Error, requested: usize) -> Error {
    let is_memory = matches!(error.kind(), ErrorKind::Limit | ErrorKind::CardFull);
    if let Some(shortage) = error.shortage_mut() {
        let stats = Stats::of(heap);
        (shortage.requested, shortage.live) = (requested, stats.live);
        (shortage.held, shortage.stranded) = (stats.held, stats.stranded);
        (shortage.capacity, shortage.reserved) = (stats.limit, stats.reserved);
        if is_memory {
            shortage.would_fit = would_fit(heap);
        }
        let free = heap.budget.room().saturating_add(stats.cached + stats.waiting);
        let is_cause = is_memory && (1..=stats.stranded).contains(&requested.saturating_sub(free));
        shortage.hint = is_cause.then_some(if heap.settings.is_fixed {
            "the stranded bytes would do if the pool could remap: use `limit` in place of `fixed`"
        } else if heap.settings.may_compact && !heap.space.keeps_large_chunks_whole {
            "compaction could not run here: without `compact` the pool strands no whole granule"
        } else {
            "the stranded bytes lie between live blocks: an arena keeps short-lived ones apart"
        });
    }
    error
}
