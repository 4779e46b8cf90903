//! Gives back the free parts of chunks that are partly in use, with no address or byte changed.
//!
//! The parts to keep are copied out first, and only then does the chunk go. From that moment the
//! parts are [`Dormant`], so a failure leaves the heap asleep with its data whole.

use super::Heap;
use super::chunks::Chunk;
use super::sleep::{Contents, Dormant};
use crate::backend::{Call, Purpose};
use crate::error::Result;
use crate::memory::{self, AddressRange};
use crate::placement::{Owner, Span, Tag, Use, round_down, round_up};
use crate::streams::RawStream;

impl Heap {
    /// Nothing may touch the heap's memory meanwhile, and it has just been trimmed.
    pub fn compact(&mut self) -> Result<()> {
        let granule = self.settings.granule;
        let granules = |span: Span| {
            Span::between(round_up(span.start, granule), round_down(span.end(), granule))
        };
        let free = self.ranges.largest(Owner::ANYONE);
        let mut holes: Vec<_> =
            free.map(|range| (range, granules(self.ranges.span(range)))).collect();
        holes.retain(|(_, hole)| hole.len > 0);
        holes.sort_unstable_by_key(|(_, hole)| hole.start);
        let spans: Vec<_> = holes.iter().map(|&(_, hole)| hole).collect();
        let mut homes: Vec<_> = spans
            .iter()
            .flat_map(|&hole| self.chunks.under(hole))
            .map(|chunk| chunk.home)
            .collect();
        homes.dedup();
        let Some(longest) = homes.iter().map(|home| home.len).max() else { return Ok(()) };

        let stream = RawStream::create(&self.device)?;
        let scratch = AddressRange::reserve(&self.device, longest, granule)?;
        let mut done_up_to = 0;
        let outcome = homes.into_iter().try_for_each(|home| {
            let parts = self.copy_out(home, &kept_parts(home, &spans), &stream, scratch.span)?;
            (self.dormant, self.is_asleep) = (parts, true);
            if let Some(chunk) = self.chunks.remove(home.start).filter(|chunk| chunk.edges > 0) {
                self.blurred -= chunk.home.len;
            }
            done_up_to = home.end();
            self.wake().or_else(|_| self.wake())
        });
        for (range, hole) in holes {
            let gone = hole.intersect(Span::between(0, done_up_to));
            if gone.len > 0 {
                let taken = self.ranges.take(range, gone, Use::Block);
                self.ranges.free(taken, Tag::VACANT);
            }
        }
        outcome
    }

    /// Saves `parts` of the chunk at `home`: in new chunks if there is room, else on the host.
    fn copy_out(
        &mut self,
        home: Span,
        parts: &[Span],
        stream: &RawStream,
        scratch: Span,
    ) -> Result<Vec<Dormant>> {
        let contents = match self.copy_on_card(home, parts, stream, scratch) {
            Err(error) if error.is_out_of_memory() => {
                parts.iter().map(|&part| Contents::download(part, stream)).collect()
            }
            copied => copied,
        }?;
        let places: Vec<_> = self.chunks.under(home).flat_map(Chunk::places).collect();
        let dormant = parts.iter().zip(contents).map(|(&part, contents)| {
            let places = places.iter().map(|place| place + (part.start - home.start)).collect();
            Dormant { home: part, places, contents }
        });
        Ok(dormant.collect())
    }

    fn copy_on_card(
        &mut self,
        home: Span,
        parts: &[Span],
        stream: &RawStream,
        scratch: Span,
    ) -> Result<Vec<Contents>> {
        self.ensure_room(parts.iter().map(|part| part.len).sum())?;
        let mut chunks = Vec::new();
        let copied = parts.iter().try_for_each(|&part| {
            let to = Span { start: scratch.start + (part.start - home.start), len: part.len };
            let mut chunk = Chunk::create(&self.device, part, Purpose::General)?;
            chunk.map(to.start)?;
            chunks.push(chunk);
            memory::open(&self.device, to, &[])?;
            // SAFETY: both ranges are mapped, and stay so until the stream has finished.
            stream.call(Call::Copy, |b, stream| unsafe {
                b.copy(to.start, part.start, to.len, stream)
            })
        });
        copied.and(stream.finish())?;
        chunks.iter_mut().for_each(Chunk::unmap_all);
        Ok(chunks.into_iter().map(Contents::OnCard).collect())
    }
}

/// What is left of `home` without `holes`, which are in order.
fn kept_parts(home: Span, holes: &[Span]) -> Vec<Span> {
    let first = holes.partition_point(|hole| hole.end() <= home.start);
    let inside = holes[first..].iter().take_while(|hole| hole.start < home.end());
    let starts = [home.start].into_iter().chain(inside.clone().map(|hole| hole.end()));
    let ends = inside.map(|hole| hole.start).chain([home.end()]);
    starts.zip(ends).map(|(start, end)| Span::between(start, end)).filter(|it| it.len > 0).collect()
}
