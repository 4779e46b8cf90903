//! Gives back the free parts of chunks that are partly in use, with no address or byte changed.
//!
//! The parts to keep are copied out first, and only then does the chunk go. From that moment the
//! heap is asleep, so a failure leaves it so with its data whole.

use std::sync::Arc;

use super::sleep::download;
use super::state::{Contents, Heap, HeapGuard, SavedChunk};
use crate::backend::{Call, Purpose};
use crate::error::Result;
use crate::memory::{Mapping, Source};
use crate::placement::{Discards, Owner, Piece, Span, Tag, Use, round_down, round_up};
use crate::streams::RawStream;

impl HeapGuard<'_> {
    /// Nothing may touch the heap's memory meanwhile.
    pub fn compact(&mut self) -> Result<()> {
        if self.come_to_rest()? { self.split_shared_chunks() } else { Ok(()) }
    }
}

impl Heap {
    fn split_shared_chunks(&mut self) -> Result<()> {
        let (granule, ranges) = (self.settings.granule, &self.books.ranges);
        let free_granules = |range| {
            let free = ranges.span(range);
            let span = Span::between(round_up(free.start, granule), round_down(free.end(), granule));
            (span.len > 0).then_some(Piece { range, span })
        };
        let mut holes: Vec<_> = ranges.largest(Owner::ANYONE).filter_map(free_granules).collect();
        holes.sort_unstable_by_key(|hole| hole.span.start);
        let under = holes.iter().flat_map(|it| self.pages.within(self.books.chunks.cover(it.span)));
        let mut chunks: Vec<_> =
            under.filter_map(|it| Some((it.span, Arc::as_ptr(it.chunk()?)))).collect();
        chunks.dedup();
        let Some(longest) = chunks.iter().map(|(home, _)| home.len).max() else { return Ok(()) };

        let (places, stream) = (self.places(), RawStream::create(&self.device)?);
        let scratch = self.pages.reserve(longest, granule)?;
        let mut done_up_to = 0;
        let outcome = chunks.into_iter().try_for_each(|(home, chunk)| {
            let parts = kept_parts(home, &holes);
            let contents = self.copy_out(home, &parts, &stream, scratch)?;
            self.replace(home, &places[&chunk], &parts, contents);
            done_up_to = home.end();
            self.wake().or_else(|_| self.wake())
        });
        let mut discards = Discards::unreserve(scratch);
        for Piece { range, span } in holes {
            let span = span.intersect(Span::between(0, done_up_to));
            if span.len > 0 {
                self.books.windows.hide(span, &mut discards);
                let gone = self.books.ranges.take(Piece { range, span }, Use::Pending);
                self.books.ranges.free(gone, Tag::VACANT);
            }
        }
        drop(self.pages.remove(discards));
        outcome
    }

    /// Saves `parts` of the chunk at `home`: in new chunks if there is room, else on the host.
    fn copy_out(
        &mut self,
        home: Span,
        parts: &[Span],
        stream: &RawStream,
        scratch: Span,
    ) -> Result<Vec<Contents>> {
        let in_scratch = |part: Span| part.moved(home.start, scratch.start);
        let room = self.budget.check_room(parts.iter().map(|part| part.len).sum());
        let items = parts.iter().map(|&part| (in_scratch(part), Source::New(Purpose::General)));
        let mappings = match room.and_then(|()| self.pages.batch(items).run()) {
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

    /// Releases the chunk at `home`, and falls asleep with its `parts` to come back in its `places`.
    fn replace(&mut self, home: Span, places: &[Span], parts: &[Span], contents: Vec<Contents>) {
        let save = |(part, contents): (&Span, _)| {
            let places = places.iter().map(|it| part.moved(home.start, it.start).start).collect();
            SavedChunk { len: part.len, places, contents }
        };
        self.asleep = Some(parts.iter().zip(contents).map(save).collect());
        drop(self.pages.remove(Discards { unmap: places.to_vec(), ..Discards::default() }));
        self.books.chunks.clear(home);
        parts.iter().for_each(|&part| self.books.chunks.join(part));
    }
}

/// What is left of `home` without `holes`, which are in order.
fn kept_parts(home: Span, holes: &[Piece]) -> Vec<Span> {
    let first = holes.partition_point(|hole| hole.span.end() <= home.start);
    let inside = holes[first..].iter().map(|it| it.span).take_while(|it| it.start < home.end());
    let starts = [home.start].into_iter().chain(inside.clone().map(|hole| hole.end()));
    let ends = inside.map(|hole| hole.start).chain([home.end()]);
    starts.zip(ends).map(|(start, end)| Span::between(start, end)).filter(|it| it.len > 0).collect()
}
