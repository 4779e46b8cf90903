//! Cuts the large chunks that blocks share, with no address or byte changed, and gives back their
//! free granules. Only a pool that may compact has such chunks.
//!
//! The parts to keep are copied out first, and only then does the chunk go. A failure after that
//! leaves the pool asleep with its data whole.

use std::sync::Arc;

use super::backup::{Backup, check_host_has};
use super::checks::{check_can_begin, check_not_imported};
use super::cuts::{kept_parts, shared_edges};
use super::moves::{self, Placed, bring_back, download, put_away, upload};
use crate::driver::{Call, Chunk, Contents, Discards, Mapping, Purpose, SavedChunk, Source, TagId};
use crate::error::Result;
use crate::heap::{Heap, HeapGuard};
use crate::placement::{Owner, Piece, Stamp, Use};
use crate::span::{Span, round_down, round_up};
use crate::stream::{RawStream, Timeout};

/// Nothing may touch the pool's memory meanwhile.
pub(crate) fn compact(heap: &mut HeapGuard<'_>, stream: &RawStream) -> Result<()> {
    // Also before the wait, which a shortage would otherwise make in vain each time.
    check_not_imported(heap, &moves::on_card(heap))?;
    check_can_begin(heap)?;
    let device = Arc::clone(&heap.device);
    heap.unlocked(|| device.synchronize())?;
    heap.release_all(Timeout::Never)?;
    heap.wait_for_jobs(|heap| heap.jobs > 0);
    if device.is_asleep() || heap.space.keeps_large_chunks_whole {
        return Ok(());
    }
    let chunks = moves::on_card(heap);
    check_not_imported(heap, &chunks)?;
    cut_shared_chunks(heap, chunks, stream)?;
    // Memory is short, and likely to stay so. Without this every peak would compact.
    heap.space.keeps_large_chunks_whole = true;
    if heap.streams.tagged.iter().next().is_some() {
        // A tag gives up whole chunks only, so it still has the granules that were cut out.
        heap.release_all(Timeout::Never)?;
    }
    Ok(())
}

fn cut_shared_chunks(
    heap: &mut Heap,
    mut chunks: Vec<Placed<Chunk>>,
    stream: &RawStream,
) -> Result<()> {
    let (granule, ranges) = (heap.settings.granule, &heap.space.ranges);
    let free_granules = |range| {
        let free = ranges.span(range);
        let span = Span::between(round_up(free.start, granule), round_down(free.end(), granule));
        (span.len > 0).then_some(Piece { range, span })
    };
    let mut holes: Vec<_> = ranges.largest(Owner::ANYONE).filter_map(free_granules).collect();
    holes.sort_unstable_by_key(|hole| hole.span.start);
    let edges = shared_edges(&heap.space);
    let next_edge = |span: Span| edges.get(edges.partition_point(|&edge| edge < span.start));
    chunks.retain(|it| next_edge(it.span).is_some_and(|&edge| it.span.contains(edge)));
    let Some(longest) = chunks.iter().map(|it| it.span.len).max() else { return Ok(()) };

    let scratch = heap.pages.reserve(longest, granule)?;
    let mut done_up_to = 0;
    let outcome = chunks.into_iter().try_for_each(|chunk| {
        let parts = kept_parts(chunk.span, &edges, &holes, granule);
        let contents = copy_out(heap, chunk.span, &parts, stream, scratch)?;
        done_up_to = chunk.span.end();
        let saved = replace(heap, chunk, &parts, contents);
        put_back(heap, &saved, stream)
            .or_else(|_| put_back(heap, &saved, stream))
            .inspect_err(|_| heap.device.set_asleep(true))
    });
    let mut discards = Discards::unreserve(scratch);
    for Piece { range, span } in holes {
        let span = span.intersect(Span::between(0, done_up_to));
        if span.len > 0 {
            heap.space.remove_chunks(span, &mut discards);
            let gone = heap.space.ranges.take(Piece { range, span }, Use::Pending);
            heap.space.ranges.free(gone, Stamp::VACANT);
        }
    }
    drop(heap.pages.remove(discards));
    outcome
}

/// Saves `parts` of the chunk at `primary`: in new chunks if there is room, else on the host.
fn copy_out(
    heap: &mut Heap,
    primary: Span,
    parts: &[Span],
    stream: &RawStream,
    scratch: Span,
) -> Result<Vec<Contents>> {
    let in_scratch = |part: Span| part.moved(primary.start, scratch.start);
    let room = heap.budget.check_room(parts.iter().map(|part| part.len).sum());
    let items = parts.iter().map(|&part| (in_scratch(part), Source::New(Purpose::General)));
    let mappings = match room.and_then(|()| heap.pages.batch(items).run()) {
        Err(error) if error.is_out_of_memory() => {
            return copy_to_host(heap, parts, stream);
        }
        mappings => mappings?,
    };
    let copied = parts.iter().try_for_each(|&part| {
        let (to, from) = (in_scratch(part).start, part.start);
        // SAFETY: both ranges are mapped, and stay so until the stream has finished.
        stream.call(Call::Copy, |b, stream| unsafe { b.copy(to, from, part.len, stream) })
    });
    copied.and(stream.synchronize_before_unmapping())?;
    Ok(mappings.iter().filter_map(Mapping::chunk).cloned().map(Contents::OnCard).collect())
}

fn copy_to_host(heap: &Heap, parts: &[Span], stream: &RawStream) -> Result<Vec<Contents>> {
    let lens: Vec<_> = parts.iter().map(|part| part.len).collect();
    check_host_has(lens.iter().sum())?;
    let on_host = Backup::default().divide(&heap.device, &lens)?;
    // SAFETY: the chunk and the host's pages stay until the wait below.
    let copy = |(part, to): (&Span, &Vec<_>)| unsafe { download(stream, part.start, to) };
    let copied = parts.iter().zip(&on_host).try_for_each(copy);
    copied.and(stream.synchronize_before_unmapping())?;
    Ok(on_host.into_iter().map(Contents::OnHost).collect())
}

/// Releases a chunk, and keeps its places for its `parts`.
fn replace(
    heap: &mut Heap,
    Placed { chunk, span: primary, places, .. }: Placed<Chunk>,
    parts: &[Span],
    contents: Vec<Contents>,
) -> Vec<Placed<SavedChunk>> {
    let mapped = places.iter().map(|&start| Span { start, ..primary }).collect();
    drop((heap.pages.remove(Discards::unmap(mapped)), chunk));
    heap.space.chunks_mut().remove(primary);
    heap.space.chunks_mut().add(parts);
    let save = |(&span, contents): (&Span, _)| {
        // With no tag, so that any wake brings it back.
        let chunk = SavedChunk::new(&heap.device, span.len, TagId::NONE, contents);
        let places: Vec<_> = places.iter().map(|&at| span.moved(primary.start, at).start).collect();
        heap.pages.insert(places.iter().map(|&at| Mapping::place_for(&chunk, at)));
        Placed { chunk, tag: TagId::NONE, span, places }
    };
    parts.iter().zip(contents).map(save).collect()
}

/// It asks nothing of the budget: it takes back less than has just been given up, even where a
/// lowered limit would refuse that.
fn put_back(heap: &mut Heap, saved: &[Placed<SavedChunk>], stream: &RawStream) -> Result<()> {
    let chunks = bring_back(heap, saved)?;
    // SAFETY: the chunks and their contents stay until the wait below.
    let queued = saved.iter().try_for_each(|it| unsafe { upload(stream, it) });
    queued.and(stream.synchronize_before_unmapping()).inspect_err(|_| {
        chunks.into_iter().zip(saved).for_each(|(chunk, it)| put_away(heap, chunk, [&it.chunk]));
    })
}
