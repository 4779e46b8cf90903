//! Checks the heap's records against each other, and against what is mapped.

use std::sync::Arc;

use super::layout::backed;
use super::stats::Stats;
use crate::heap::Heap;
use crate::placement::Use;
use crate::span::Span;

/// Names the first rule that is broken, if any is.
pub(crate) fn check(heap: &Heap) -> Result<(), &'static str> {
    let Heap { space, pages, device, settings, .. } = heap;
    space.check()?;
    let chunk_at = |address| {
        let mapping = pages.around(address)?;
        Some((mapping.chunk().map(Arc::as_ptr), mapping.saved().map(Arc::as_ptr)))
    };
    let mut listed = 0;
    for range in backed(heap) {
        let (span, is_vector) =
            (space.ranges.span(range), space.ranges.usage(range) == Some(Use::Vector));
        let mapped = || pages.within(space.chunks.cover(span)).map(|mapping| mapping.span);
        if mapped().any(|chunk| space.chunks.around(chunk.start) != chunk) {
            return Err("a chunk is recorded in the wrong place");
        }
        if !is_vector && mapped().map(|it| it.intersect(span).len).sum::<usize>() != span.len {
            return Err("a range is not backed by mapped chunks");
        }
        let is_asleep = heap.streams.get(range.owner).is_some_and(|it| it.is_asleep());
        let has_place = || pages.within(span).any(|it| it.saved().is_some());
        if !is_vector && !is_asleep && !device.is_asleep() && has_place() {
            return Err("a range that is awake has no memory");
        }
        listed += span.len;
    }
    let is_shown = |(primary, at): (Span, usize)| {
        let mut granules = (0..primary.len).step_by(settings.granule);
        granules.all(|offset| chunk_at(primary.start + offset) == chunk_at(at + offset))
    };
    let stats = Stats::of(heap);
    let is_at_rest = heap.jobs == 0 && device.check_owed().is_ok();
    let rules = [
        (space.windows.runs().all(is_shown), "a window maps other chunks than recorded"),
        (listed == stats.held + stats.asleep || !is_at_rest, "held bytes are miscounted"),
        (stats.held <= settings.limit, "the limit is passed"),
        (stats.overflow <= settings.overflow, "the bound on overflow is passed"),
        (heap.usage().on_host <= stats.overflow, "overflow is miscounted"),
        (
            stats.parts().iter().map(|it| it.1).sum::<usize>()
                == stats.held + stats.overflow + stats.asleep,
            "statistics do not add up",
        ),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(rule))
}
