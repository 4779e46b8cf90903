//! Cuts the large chunks that blocks share, with no address or byte changed, and gives back their
//! free granules. Only a pool that may compact has such chunks.
//!
//! The parts to keep are copied out first, and only then does the chunk go. A failure after that
//! leaves the pool asleep with its data whole.

use std::sync::Arc;

use super::sleep::{Contents, SavedChunk, come_to_rest, download, places, save, wake_on};
use crate::driver::{Call, Discards, Mapping, Purpose, Source};
use crate::error::Result;
use crate::heap::{Heap, HeapGuard};
use crate::placement::{Owner, Piece, Stamp, Use};
use crate::span::{Span, round_down, round_up};
use crate::stream::RawStream;

/// Nothing may touch the pool's memory meanwhile.
pub(crate) fn compact(heap: &mut HeapGuard<'_>, stream: &RawStream) -> Result<()> {
    if come_to_rest(heap)? && !heap.space.keeps_large_chunks_whole {
        cut_shared_chunks(heap, stream)?;
        // Memory is short, and likely to stay so. Without this every peak would compact.
        heap.space.keeps_large_chunks_whole = true;
    }
    Ok(())
}

fn cut_shared_chunks(heap: &mut Heap, stream: &RawStream) -> Result<()> {
    let (granule, ranges) = (heap.settings.granule, &heap.space.ranges);
    let free_granules = |range| {
        let free = ranges.span(range);
        let span = Span::between(round_up(free.start, granule), round_down(free.end(), granule));
        (span.len > 0).then_some(Piece { range, span })
    };
    let mut holes: Vec<_> = ranges.largest(Owner::ANYONE).filter_map(free_granules).collect();
    holes.sort_unstable_by_key(|hole| hole.span.start);
    let mut edges: Vec<_> = ranges.all().into_iter().map(|it| ranges.span(it).start).collect();
    edges.retain(|&edge| heap.space.chunks.is_inside_large(edge));
    let shared = edges.iter().filter_map(|&edge| heap.pages.around(edge));
    let mut chunks: Vec<_> =
        shared.filter_map(|it| Some((it.span, Arc::as_ptr(it.chunk()?)))).collect();
    chunks.dedup();
    let Some(longest) = chunks.iter().map(|(primary, _)| primary.len).max() else { return Ok(()) };

    let places = places(heap);
    let scratch = heap.pages.reserve(longest, granule)?;
    let mut done_up_to = 0;
    let outcome = chunks.into_iter().try_for_each(|(primary, chunk)| {
        let parts = kept_parts(primary, &edges, &holes, granule);
        let contents = copy_out(heap, primary, &parts, stream, scratch)?;
        replace(heap, primary, &places[&chunk], &parts, contents);
        done_up_to = primary.end();
        wake_on(heap, stream)
            .or_else(|_| wake_on(heap, stream))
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
            return parts.iter().map(|&part| download(part, stream)).collect();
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

/// Releases the chunk at `primary`, and saves its `parts` to come back in its `places`.
fn replace(
    heap: &mut Heap,
    primary: Span,
    places: &[Span],
    parts: &[Span],
    contents: Vec<Contents>,
) {
    let describe = |(part, contents): (&Span, _)| {
        let places = places.iter().map(|it| part.moved(primary.start, it.start).start).collect();
        SavedChunk { len: part.len, places, contents }
    };
    save(heap, parts.iter().zip(contents).map(describe).collect());
    drop(heap.pages.remove(Discards::unmap(places.to_vec())));
    heap.space.chunks_mut().remove(primary);
    heap.space.chunks_mut().add(parts);
}

/// `primary`, cut at the granules around each of `edges`, without `holes`. Both are in order.
fn kept_parts(primary: Span, edges: &[usize], holes: &[Piece], granule: usize) -> Vec<Span> {
    let inside = &edges[edges.partition_point(|&edge| edge < primary.start)..];
    let inside = inside.iter().take_while(|&&edge| edge < primary.end());
    let cuts = inside.flat_map(|&edge| [round_down(edge, granule), round_up(edge, granule)]);
    let mut cuts: Vec<_> = cuts.chain([primary.start, primary.end()]).collect();
    cuts.sort_unstable();
    let is_free = |part: &Span| {
        let next = holes.partition_point(|hole| hole.span.end() <= part.start);
        holes.get(next).is_some_and(|hole| hole.span.covers(*part))
    };
    let parts = cuts.windows(2).map(|pair| Span::between(pair[0], pair[1]));
    parts.filter(|part| part.len > 0 && !is_free(part)).collect()
}
