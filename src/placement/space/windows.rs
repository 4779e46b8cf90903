//! Windows, the second mappings that stitched blocks lie in: which primary addresses each *shows*,
//! and who may still be using it.
//!
//! A window outlives its blocks, so an iteration that repeats finds it ready and makes no driver call.

use std::collections::BTreeSet;

use slab::Slab;

use crate::driver::Discards;
use crate::placement::ranges::{Piece, RangeId};
use crate::placement::stamp::Stamp;
use crate::span::{Span, round_up};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WindowId(usize);

/// Names a block that lies in a window.
#[derive(Clone, Copy, Debug)]
pub struct StitchedId(pub u32);

/// What a window's addresses may be used for again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reuse {
    ByBlocks,
    /// They were a vector's, and have room for another to grow.
    ByVector,
    /// They only wait to be unmapped.
    Never,
}

/// Whole chunks that are neighbours both at their primary addresses and in a window.
#[derive(Clone, Copy)]
struct Run {
    primary: Span,
    /// Its address in the window.
    at: usize,
}

impl Run {
    /// The part of this run that shows `primary`.
    fn part(self, primary: Span) -> Self {
        let primary = self.primary.intersect(primary);
        Self { primary, at: self.at + (primary.start - self.primary.start) }
    }

    fn shown(self) -> Span {
        Span { start: self.at, len: self.primary.len }
    }
}

struct Window {
    addresses: Span,
    /// What it showed when it was made.
    len: usize,
    reuse: Reuse,
    /// In the order of `at`, with gaps where chunks have been taken away.
    runs: Vec<Run>,
    blocks: usize,
    /// The last free here of each stream. All must pass before the window is unmapped.
    frees: Vec<Stamp>,
    last_use: u64,
}

/// A place for a block in a window.
pub struct Spot {
    pub window: WindowId,
    pub address: usize,
    pub pieces: Vec<Piece>,
}

#[derive(Default)]
pub struct Windows {
    all: Slab<Window>,
    /// Those with no block in them, by length.
    idle: BTreeSet<(usize, WindowId)>,
    stitched: Slab<(WindowId, Vec<RangeId>)>,
    /// The bytes that all windows show.
    shown: usize,
    clock: u64,
}

impl Windows {
    pub fn shown(&self) -> usize {
        self.shown
    }

    /// Notes that `primaries` are mapped side by side from the start of `addresses`, where work up to
    /// `stamp` may still reach them.
    pub fn add(
        &mut self,
        addresses: Span,
        primaries: &[Span],
        reuse: Reuse,
        stamp: Stamp,
    ) -> WindowId {
        let runs = Span::row(primaries, addresses.start).map(|(primary, at)| Run {
            primary: Span { len: at.intersect(addresses).len, ..primary },
            at: at.start,
        });
        let runs: Vec<_> = runs.filter(|run| run.primary.len > 0).collect();
        let len = runs.iter().map(|run| run.primary.len).sum();
        let (frees, last_use) = (vec![stamp], self.clock);
        let window = Window { addresses, len, reuse, runs, blocks: 0, frees, last_use };
        let id = WindowId(self.all.insert(window));
        self.idle.insert((len, id));
        self.shown += len;
        id
    }

    /// Notes a block that is made of `ranges`.
    pub fn enter(&mut self, id: WindowId, ranges: Vec<RangeId>) -> StitchedId {
        self.clock += 1;
        self.occupy(id).last_use = self.clock;
        StitchedId(self.stitched.insert((id, ranges)) as u32)
    }

    /// Forgets a block, and returns its ranges.
    pub fn leave(&mut self, block: StitchedId, stamp: Stamp) -> Vec<RangeId> {
        let (id, ranges) = self.stitched.remove(block.0 as usize);
        let window = self.vacate(id);
        window.frees.retain(|earlier| earlier.owner != stamp.owner);
        window.frees.push(stamp);
        ranges
    }

    /// The window of a block that has no other block in it.
    pub fn left_empty_by(&self, block: StitchedId) -> Option<WindowId> {
        let (id, _) = self.stitched[block.0 as usize];
        (self.all[id.0].blocks == 1).then_some(id)
    }

    fn occupy(&mut self, id: WindowId) -> &mut Window {
        let window = &mut self.all[id.0];
        window.blocks += 1;
        self.idle.remove(&(window.len, id));
        window
    }

    fn vacate(&mut self, id: WindowId) -> &mut Window {
        let window = &mut self.all[id.0];
        window.blocks -= 1;
        self.idle.extend((window.blocks == 0).then_some((window.len, id)));
        window
    }

    /// The windows with no block in them that were made with at least `len` bytes, shortest first.
    pub fn idle(&self, len: usize) -> impl DoubleEndedIterator<Item = WindowId> {
        self.idle.range((len, WindowId(0))..).map(|&(_, id)| id)
    }

    /// How many stretches of primary addresses a window shows, if it is still there.
    pub fn pieces(&self, id: WindowId) -> usize {
        self.all.get(id.0).map_or(0, |window| window.runs.len())
    }

    /// The first place that `suits`, where one of `windows` shows `len` bytes at `align` that are
    /// all in `free`, which is in address order.
    pub fn find(
        &self,
        mut windows: impl Iterator<Item = WindowId>,
        free: &[Piece],
        (len, align): (usize, usize),
        suits: impl Fn(&[Piece]) -> bool,
    ) -> Option<Spot> {
        let mut pieces = Vec::new();
        windows.find_map(|id| {
            let window = self.all.get(id.0).filter(|it| it.reuse == Reuse::ByBlocks)?;
            let address = find_in(&window.runs, free, (len, align), &mut pieces)?;
            suits(&pieces).then(|| Spot { window: id, address, pieces: pieces.clone() })
        })
    }

    /// A former vector's window that `suits`, and still shows all that it did, all of it in `free`.
    pub fn find_for_vector(
        &self,
        free: &[Piece],
        suits: impl Fn(Span, &[Stamp]) -> bool,
    ) -> Option<Spot> {
        let mut pieces = Vec::new();
        self.idle.iter().rev().find_map(|&(len, id)| {
            let window = Some(&self.all[id.0]).filter(|it| it.reuse == Reuse::ByVector)?;
            let address = find_in(&window.runs, free, (len, 1), &mut pieces)?;
            let spot = || Spot { window: id, address, pieces: pieces.clone() };
            suits(window.addresses, &window.frees).then(spot)
        })
    }

    /// Takes the chunks at `primary` out of every window.
    pub fn hide(&mut self, primary: Span, discards: &mut Discards) {
        let is_hit = |run: &Run| run.primary.intersect(primary).len > 0;
        let sides = [Span::between(0, primary.start), Span::between(primary.end(), usize::MAX)];
        for (_, window) in self.all.iter_mut().filter(|(_, it)| it.runs.iter().any(is_hit)) {
            for run in window.runs.iter().filter(|run| is_hit(run)) {
                discards.unmap.push(run.part(primary).shown());
                self.shown -= run.part(primary).primary.len;
            }
            let parts = window.runs.iter().flat_map(|run| sides.map(|side| run.part(side)));
            window.runs = parts.filter(|run| run.primary.len > 0).collect();
        }
    }

    /// Where windows for blocks show the chunk at `primary`, most recently used first. Each window
    /// stays until it is given to [`mend`](Self::mend).
    pub fn pin(&mut self, primary: Span, most: usize) -> Vec<(WindowId, Span)> {
        let for_blocks = self.all.iter().filter(|(_, window)| window.reuse == Reuse::ByBlocks);
        let places = for_blocks.flat_map(|(id, window)| {
            let runs = window.runs.iter().filter(|run| run.primary.covers(primary));
            runs.map(move |run| (WindowId(id), run.part(primary).shown()))
        });
        let mut places: Vec<_> = places.collect();
        places.sort_by_key(|(id, _)| std::cmp::Reverse(self.all[id.0].last_use));
        places.truncate(most);
        places.iter().for_each(|&(id, _)| _ = self.occupy(id));
        places
    }

    /// Lets a pinned window go. With a `primary`, notes that it is shown at `place` again.
    pub fn mend(&mut self, (id, place): (WindowId, Span), primary: Option<Span>) {
        self.shown += primary.map_or(0, |primary| primary.len);
        let window = self.vacate(id);
        let Some(primary) = primary else { return };
        let index = window.runs.partition_point(|run| run.at < place.start);
        window.runs.insert(index, Run { primary, at: place.start });
        window.runs.dedup_by(|next, run| {
            let continues = next.primary.start == run.primary.end() && next.at == run.shown().end();
            run.primary.len += if continues { next.primary.len } else { 0 };
            continues
        });
    }

    /// The frees that must pass before the windows with no block in them can go.
    pub fn idle_frees(&self) -> impl Iterator<Item = Stamp> {
        self.idle(0).flat_map(|id| self.all[id.0].frees.iter().copied())
    }

    /// The same for the [spent](Self::spent) ones.
    pub fn spent_frees(&self) -> impl Iterator<Item = Stamp> {
        self.spent().flat_map(|id| self.all[id.0].frees.iter().copied())
    }

    /// The windows that have no block in them, and cannot be used again.
    pub fn spent(&self) -> impl Iterator<Item = WindowId> {
        self.idle(0).filter(|id| self.all[id.0].reuse == Reuse::Never)
    }

    /// Whether a block's window was made of just these primary ranges, and has lost none of them.
    pub fn shows_exactly(&self, block: StitchedId, primaries: impl Iterator<Item = Span>) -> bool {
        let window = &self.all[self.stitched[block.0 as usize].0.0];
        let shown = || window.runs.iter().map(|run| run.primary);
        shown().map(|it| it.len).sum::<usize>() == window.len && shown().eq(primaries)
    }

    /// Forgets a window and its one block, whose addresses stay mapped.
    pub fn remove_with(&mut self, block: StitchedId) {
        let (id, _) = self.stitched.remove(block.0 as usize);
        self.remove(id);
    }

    /// Gives up about `bytes` of what idle windows show, least recently used first, and every idle
    /// one that cannot be used again. `chunk_start` finds the start of the chunk around a primary address.
    pub fn evict(
        &mut self,
        mut bytes: usize,
        has_passed: impl Fn(Stamp) -> bool,
        chunk_start: impl Fn(usize) -> usize,
    ) -> Discards {
        let is_done = |id: &WindowId| self.all[id.0].frees.iter().all(|&stamp| has_passed(stamp));
        let mut idle: Vec<_> = self.idle(0).filter(is_done).collect();
        idle.sort_unstable_by_key(|&id| (self.all[id.0].last_use, id));
        let mut discards = Discards::default();
        for id in idle {
            let Window { runs, reuse, .. } = &mut self.all[id.0];
            if *reuse == Reuse::Never {
                discards.unreserve.push(self.remove(id));
                continue;
            }
            while bytes > 0
                && let Some(run) = runs.pop()
            {
                let cut = (bytes < run.primary.len).then(|| chunk_start(run.primary.end() - bytes));
                let gone = run.part(Span::between(cut.unwrap_or(0), run.primary.end()));
                let kept = run.part(Span::between(0, gone.primary.start));
                runs.extend(Some(kept).filter(|kept| kept.primary.len > 0));
                discards.unmap.push(gone.shown());
                self.shown -= gone.primary.len;
                bytes = bytes.saturating_sub(gone.primary.len);
            }
            if runs.is_empty() {
                discards.unreserve.push(self.remove(id));
            }
        }
        discards
    }

    /// Each primary range that a window for reuse shows, and the address where it does.
    pub fn runs(&self) -> impl Iterator<Item = (Span, usize)> {
        let reusable = self.all.iter().filter(|(_, window)| window.reuse != Reuse::Never);
        reusable.flat_map(|(_, window)| window.runs.iter().map(|run| (run.primary, run.at)))
    }

    /// Forgets a window that has no block in it, and returns its addresses.
    pub fn remove(&mut self, id: WindowId) -> Span {
        let window = self.all.remove(id.0);
        self.idle.remove(&(window.len, id));
        self.shown -= window.runs.iter().map(|run| run.primary.len).sum::<usize>();
        window.addresses
    }
}

/// The first address where `runs` show `len` free bytes in a row. Leaves their primary ranges in `pieces`.
fn find_in(
    runs: &[Run],
    free: &[Piece],
    (len, align): (usize, usize),
    pieces: &mut Vec<Piece>,
) -> Option<usize> {
    let end = runs.last()?.shown().end();
    let mut found = Span { start: 0, len: 0 };
    for run in runs {
        let first = free.partition_point(|it| it.span.end() <= run.primary.start);
        for piece in free[first..].iter().take_while(|it| it.span.start < run.primary.end()) {
            let Run { mut primary, at } = run.part(piece.span);
            if at != found.end() || found.len == 0 {
                found = Span { start: round_up(at, align), len: 0 };
                primary = Span::between(primary.start + (found.start - at), primary.end());
                pieces.clear();
            }
            primary.len = primary.len.min(len - found.len);
            found.len += primary.len;
            pieces.push(Piece { range: piece.range, span: primary });
            if found.len == len {
                return are_apart(pieces).then_some(found.start);
            }
        }
        let run_end = run.shown().end();
        if end - if found.end() == run_end { found.start } else { run_end } < len {
            break;
        }
    }
    None
}

/// A window can show one chunk at both of its ends, and a block must not get the same bytes twice.
fn are_apart(pieces: &[Piece]) -> bool {
    let mut spans: Vec<_> = pieces.iter().map(|piece| piece.span).collect();
    spans.sort_unstable_by_key(|span| span.start);
    spans.is_sorted_by(|left, right| left.end() <= right.start)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::ranges::Ranges;

    type Bounds = (usize, usize);

    fn spans(bounds: &[Bounds]) -> Vec<Span> {
        bounds.iter().map(|&(start, end)| Span::between(start, end)).collect()
    }

    /// One window at 1000.
    fn showing(primaries: &[Bounds]) -> Windows {
        let mut windows = Windows::default();
        windows.add(
            Span { start: 1000, len: 32 },
            &spans(primaries),
            Reuse::ByBlocks,
            Stamp::ANYONE,
        );
        windows
    }

    fn find(windows: &Windows, free: &[Bounds], size: Bounds) -> Option<(usize, Vec<Span>)> {
        let range = Ranges::new(2, 1).add_region(Span { start: 0, len: 256 }, Stamp::ANYONE);
        let free: Vec<_> = spans(free).into_iter().map(|span| Piece { range, span }).collect();
        let spot = windows.find(windows.idle(0), &free, size, |_| true)?;
        Some((spot.address, spot.pieces.iter().map(|piece| piece.span).collect()))
    }

    #[test]
    fn a_block_runs_from_one_primary_range_into_the_next_unless_a_byte_is_taken() {
        let windows = showing(&[(40, 48), (0, 16), (24, 32)]);
        let find = |free, size| find(&windows, free, size);
        assert_eq!(find(&[(0, 20), (45, 60)], (10, 2)), Some((1006, spans(&[(46, 48), (0, 8)]))));
        assert_eq!(find(&[(0, 20), (45, 60)], (10, 8)), Some((1008, spans(&[(0, 10)]))));
        assert_eq!(find(&[(1, 30), (40, 48)], (21, 1)), Some((1009, spans(&[(1, 16), (24, 30)]))));
        assert_eq!(find(&[(1, 30), (40, 48)], (22, 1)), None);
    }

    #[test]
    fn no_byte_is_used_twice() {
        assert_eq!(find(&showing(&[(0, 8), (16, 24), (0, 8)]), &[(0, 24)], (17, 1)), None);
    }

    #[test]
    fn a_hidden_chunk_leaves_a_gap_that_no_block_crosses() {
        let (mut windows, mut discards) = (showing(&[(40, 48), (0, 24)]), Discards::default());
        windows.hide(Span::between(4, 8), &mut discards);
        assert_eq!((discards.unmap, windows.shown()), (spans(&[(1012, 1016)]), 28));
        assert_eq!(find(&windows, &[(0, 48)], (13, 1)), Some((1016, spans(&[(8, 21)]))));
    }
}
