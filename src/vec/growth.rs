//! How a vector's capacity changes. Growth has two steps, so that several can be all or nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Pod;

use super::DeviceVec;
use super::mapped::{Growth, moving_in_capture};
use crate::alloc::{Block, Fallbacks, Shape, Stream};
use crate::buffer::View;
use crate::error::{Error, ErrorKind, Result};
use crate::span::{MAX_LEN, Span, UNIT, round_down, round_up};
use crate::stream::Timeout;
use crate::tuning::{EARLY_ADOPTION_SHARE, VECTOR_GROWTH_SHARE};

fn next_rank() -> u64 {
    static RANKS: AtomicU64 = AtomicU64::new(0);
    RANKS.fetch_add(1, Relaxed)
}

/// More capacity, ready but not yet in use. Until it is committed the vector is as it was.
#[must_use]
pub(super) enum Prepared {
    Nothing,
    /// A new block that has the contents already.
    Moved(Block),
    /// More chunks under the same block, perhaps at new addresses.
    Extended(Span),
}

/// Whether a vector on `stream` can start to grow by mapping. Not from a graph's memory, which
/// keeps blocks only.
fn can_map(stream: &Stream) -> bool {
    let state = stream.state();
    state.shared.settings.can_remap() && state.scope().is_none()
}

impl<T: Pod> DeviceVec<T> {
    /// An empty vector with room for `capacity` elements.
    #[track_caller]
    pub fn with_capacity(stream: &Stream, capacity: usize) -> Result<Self> {
        let mut vec = Self::new(stream);
        vec.reserve_exact(capacity).map(|()| vec)
    }

    /// An empty vector that can grow to `max` elements, and whose address never changes.
    ///
    /// It takes addresses for all of them now, and memory only as it grows. In a fixed or managed
    /// pool, in a capture scope, or from a reservation that has that much, it takes all the memory
    /// now.
    #[track_caller]
    pub fn with_max_capacity(stream: &Stream, max: usize) -> Result<Self> {
        Ok(Self::around(Self::anchored_block(stream, max)?, Some(max)))
    }

    /// Makes room for `additional` more elements, and a little more so that appends stay cheap.
    ///
    /// For a vector that grows by mapping, the extra room is up to 1/36 of what no fork shares.
    /// The capacity is whole granules.
    #[track_caller]
    pub fn reserve(&mut self, additional: usize) -> Result<()> {
        let prepared = self.prepare(additional, false)?;
        self.commit(prepared, additional, false);
        Ok(())
    }

    /// Makes room for `additional` more elements, with no lead for later growth.
    ///
    /// A large vector's capacity is still whole granules. Where it takes over a chunk that a vector
    /// has given up, it keeps all of that chunk: up to twice what it needs while the pool has plenty
    /// of room, and more only while queued work still uses the chunk.
    #[track_caller]
    pub fn reserve_exact(&mut self, additional: usize) -> Result<()> {
        let prepared = self.prepare(additional, true)?;
        self.commit(prepared, additional, true);
        Ok(())
    }

    /// Makes room for `additional` more elements in every vector, or else in none of them. An
    /// out-of-memory error gives what they lack together.
    #[track_caller]
    pub fn reserve_all<'v>(
        vecs: impl IntoIterator<Item = &'v mut Self>,
        additional: usize,
    ) -> Result<()> {
        // Gathered first, so that a panic in the caller's iterator cannot leave a growth half done.
        let mut vecs: Vec<_> = vecs.into_iter().collect();
        let _fallbacks = Self::is_hopeless(&vecs, additional).then(Fallbacks::none);
        let outcome = match Self::grow_together(&mut vecs, additional) {
            // One may have taken more than it needs, since queued work kept it from giving any back.
            Err(error)
                if error.is_out_of_memory() && vecs.len() > 1 && Self::wait_on_host(&vecs)? =>
            {
                Self::grow_together(&mut vecs, additional)
            }
            outcome => outcome,
        };
        outcome.map_err(|error| error.asking(Self::lack(&vecs, additional)))
    }

    /// Gives the pool as much spare capacity as it can. A large vector gives up the whole chunks
    /// past its end, and others get them once the work queued so far is done. In a capture it does
    /// nothing.
    ///
    /// If the chunks that stay would be more than twice what the vector needs, and the stream is
    /// idle, the elements are copied to smaller chunks at the same address. The call waits for that
    /// copy.
    #[track_caller]
    pub fn shrink_to_fit(&mut self) -> Result<()> {
        self.shrink_to(0)
    }

    /// As [`shrink_to_fit`](Self::shrink_to_fit), but keeps room for `capacity` elements.
    #[track_caller]
    pub fn shrink_to(&mut self, capacity: usize) -> Result<()> {
        self.shrink(capacity.clamp(self.len, self.capacity()))
    }

    /// An empty block whose address will do for `max` elements.
    #[track_caller]
    fn anchored_block(stream: &Stream, max: usize) -> Result<Block> {
        let shape = Shape::of::<T>(max, 1)?;
        if shape.bytes == 0 || !can_map(stream) {
            return Block::new(stream, shape);
        }
        let adopts = !stream.state().is_reservation();
        if !adopts {
            match Block::new(stream, shape) {
                Err(error) if error.kind() == ErrorKind::ReservationSpent => {}
                outcome => return outcome,
            }
        }
        let (align, max_len) = (shape.align, Some(shape.bytes));
        Block::growable(stream, Growth { len: 0, align, max_len, rank: next_rank(), adopts })
    }

    /// Gets room for `additional` more elements ready. With `exact`, no more than it must.
    #[track_caller]
    pub(super) fn prepare(&mut self, additional: usize, exact: bool) -> Result<Prepared> {
        let most = self.max_capacity.unwrap_or(usize::MAX);
        let wanted = self.len.checked_add(additional).filter(|&wanted| wanted <= most);
        let wanted = wanted.ok_or_else(|| {
            // C and C++ keep every vector as bytes.
            let (len, unit) = (self.len, if size_of::<T>() == 1 { "bytes" } else { "elements" });
            Error::invalid(format_args!(
                "{len} + {additional} {unit} exceed the maximum capacity, {most}"
            ))
        })?;
        if wanted <= self.capacity() {
            return Ok(Prepared::Nothing);
        }
        let shape = Shape::of::<T>(wanted, 1)?;
        let ample = self.ample(shape.bytes).min(most.saturating_mul(size_of::<T>()));
        if !exact && ample > shape.bytes {
            // An overflowed vector may overflow for its extra room too, or each push would copy it.
            let _fallbacks = if self.block.is_overflowed() {
                Fallbacks::overflow_only()
            } else {
                Fallbacks::none()
            };
            match self.prepare_bytes(Shape { bytes: ample, ..shape }, false) {
                Err(error) if error.is_out_of_memory() => {}
                outcome => return outcome,
            }
        }
        self.prepare_bytes(shape, exact)
    }

    #[track_caller]
    fn commit(&mut self, prepared: Prepared, additional: usize, exact: bool) {
        match prepared {
            Prepared::Nothing => {}
            Prepared::Moved(block) => self.move_to(block),
            Prepared::Extended(span) => {
                self.block.commit(span);
                self.note_extension();
            }
        }
        self.look_ahead(additional, exact);
    }

    #[track_caller]
    fn grow_together(vecs: &mut [&mut Self], additional: usize) -> Result<()> {
        let mut ready = Vec::new();
        for vec in vecs {
            match vec.prepare(additional, true) {
                Ok(prepared) => ready.push((vec, prepared)),
                Err(error) => {
                    ready.into_iter().for_each(|(vec, prepared)| vec.abandon(prepared));
                    return Err(error);
                }
            }
        }
        for (vec, prepared) in ready {
            vec.commit(prepared, additional, true);
        }
        Ok(())
    }

    /// The bytes that `vecs` are short of, for `additional` more elements each.
    fn lack(vecs: &[&mut Self], additional: usize) -> usize {
        let each =
            vecs.iter().map(|it| it.len.saturating_add(additional).saturating_sub(it.capacity()));
        each.fold(0, usize::saturating_add).saturating_mul(size_of::<T>())
    }

    /// Whether they would take more than their pool could ever hold, so that no callback would help.
    fn is_hopeless(vecs: &[&mut Self], additional: usize) -> bool {
        let pool = |vec: &Self| Arc::as_ptr(&vec.stream().state().shared);
        vecs.chunk_by(|a, b| pool(a) == pool(b)).any(|same| {
            let (lack, shared) = (Self::lack(same, additional), &same[0].stream().state().shared);
            let own = same.iter().map(|vec| vec.block.bytes.saturating_sub(vec.shared_end));
            let total = own.fold(lack, usize::saturating_add);
            let on_card = total.saturating_sub(shared.settings.overflow);
            lack > 0 && shared.heap.enter().is_ok_and(|heap| on_card > heap.budget.capacity())
        })
    }

    /// Blocks until what the vectors have given up is free for others. False in a capture.
    fn wait_on_host(vecs: &[&mut Self]) -> Result<bool> {
        let marks: Vec<_> = vecs.iter().map(|vec| vec.stream().state().timeline.mark()).collect();
        marks.iter().try_fold(true, |all, mark| Ok(mark.wait_on_host(Timeout::Never)? && all))
    }

    pub(super) fn abandon(&mut self, prepared: Prepared) {
        if let Prepared::Extended(_) = prepared {
            self.block.shrink(self.block.bytes);
        }
    }

    #[track_caller]
    fn shrink(&mut self, capacity: usize) -> Result<()> {
        let shape = Shape::of::<T>(capacity, 1)?;
        self.ahead = None;
        let state = self.stream().state();
        self.stream().admit(self.stream())?;
        // A graph may have captured work on the very memory that would go.
        if state.is_in_capture()? {
            return Ok(());
        }
        if self.block.is_growable() {
            self.block.uses.wait_on_gpu(self.stream())?;
            match self.leave_large_chunk(shape) {
                Err(error) if error.is_out_of_memory() || error.kind() == ErrorKind::Asleep => {}
                outcome => outcome?,
            }
            self.block.shrink(shape.bytes);
        } else if self.max_capacity.is_none() && shape.bytes < self.block.bytes {
            let _on_card = (!self.block.is_overflowed()).then(Fallbacks::callbacks_only);
            self.move_to(self.copied_to(Block::new(self.stream(), shape)?)?);
        }
        Ok(())
    }

    /// Copies the elements out of chunks that have more than twice the room of `shape`.
    #[track_caller]
    fn leave_large_chunk(&mut self, shape: Shape) -> Result<()> {
        let state = self.stream().state();
        let needed = round_up(shape.bytes, state.shared.settings.granule);
        let least = self.block.least(shape.bytes);
        if least <= 2 * needed {
            return Ok(());
        }
        let _fallbacks = Fallbacks::none();
        if state.timeline.mark().wait_on_host(Timeout::Brief)? {
            // The address must stay, and nothing can be unmapped under queued work.
            self.block.shrink(least);
            let start = self.block.chunk_across(needed).start;
            self.replace(Span::between(start, least), &[needed - start])?;
        }
        Ok(())
    }

    /// The most that a vector keeps in an ordinary block.
    fn block_limit(&self) -> usize {
        if can_map(self.stream()) { self.granule() / 2 } else { MAX_LEN }
    }

    /// A capacity of `bytes` or more that makes a run of small appends cheap.
    pub(super) fn ample(&self, bytes: usize) -> usize {
        let (has, settings) = (self.block.bytes, &self.stream().state().shared.settings);
        bytes.max(if self.is_led() {
            0
        } else if self.block.is_growable() {
            // Many forks of one long prefix would otherwise each have a lead to match it.
            let own = has.saturating_sub(self.shared_end);
            has + round_down(own / VECTOR_GROWTH_SHARE, settings.granule).min(settings.max_chunk)
        } else {
            // Powers of two, so that the last two blocks fit one granule together.
            let doubled = if has == 0 { 0 } else { bytes.min(MAX_LEN).next_power_of_two() };
            doubled.clamp(UNIT, self.block_limit())
        })
    }

    #[track_caller]
    fn prepare_bytes(&mut self, shape: Shape, exact: bool) -> Result<Prepared> {
        if shape.bytes > self.granule() / EARLY_ADOPTION_SHARE {
            self.rank.get_or_insert_with(next_rank);
        }
        let growth = self.growth(shape);
        self.stream().state().born.check()?;
        if self.block.is_growable() {
            return self.block.extend(growth).map(Prepared::Extended);
        }
        // The copy would be captured, and each replay would bring back the elements as they are now.
        if self.len > 0 && !self.block.is_in_graph() && self.stream().state().raw.is_capturing()? {
            return Err(moving_in_capture());
        }
        self.copied_to(self.next_block(shape, exact)?).map(Prepared::Moved)
    }

    fn growth(&self, shape: Shape) -> Growth {
        let max_len = self.max_capacity.map(|max| max * size_of::<T>());
        let (rank, adopts) = (self.rank.unwrap_or(0), !self.stream().state().is_reservation());
        Growth { len: shape.bytes, align: shape.align, max_len, rank, adopts }
    }

    /// A new block for the elements, and a growable one if that pays.
    #[track_caller]
    fn next_block(&self, shape: Shape, exact: bool) -> Result<Block> {
        let (stream, growth) = (self.stream(), self.growth(shape));
        let (state, is_large) = (stream.state(), shape.bytes > self.block_limit());
        if state.is_reservation() {
            // Whole granules may cost more than was reserved, so a first or exact size is charged as it is.
            let is_whole = shape.bytes.is_multiple_of(state.shared.settings.granule);
            if is_large && (is_whole || !exact && self.block.bytes > 0) {
                let _fallbacks = Fallbacks::none();
                match self.mapped_block(growth) {
                    Err(error) if error.is_out_of_memory() => {}
                    outcome => return outcome,
                }
            }
        } else if is_large || !exact && self.should_adopt_early(growth) {
            return self.mapped_block(growth);
        }
        Block::new(stream, shape)
    }

    /// Whether to take over a dropped vector, though an ordinary block would still do.
    fn should_adopt_early(&self, growth: Growth) -> bool {
        let may_adopt = self.rank.is_some() && !self.block.is_growable() && can_map(self.stream());
        may_adopt && Block::is_growable_waiting(self.stream(), growth)
    }

    #[track_caller]
    fn mapped_block(&self, growth: Growth) -> Result<Block> {
        let mut block = Block::growable(self.stream(), growth)?;
        // A chunk of one granule first lets a small vector take these addresses over later.
        let granule = self.granule();
        let first = if growth.len <= 2 * granule { growth.len.min(granule) } else { growth.len };
        for len in [first, growth.len] {
            if len > block.bytes {
                let span = block.extend(Growth { len, ..growth })?;
                block.commit(span);
            }
        }
        Ok(block)
    }

    fn copied_to(&self, block: Block) -> Result<Block> {
        View::of(&block).copy_from(self.view(), self.len * size_of::<T>())?;
        Ok(block)
    }
}
