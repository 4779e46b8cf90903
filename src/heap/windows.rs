//! Stitched blocks, and the cache of windows that they leave behind.

use std::collections::HashMap;

use slab::Slab;

use super::chunks::Serial;
use super::{Effort, Heap, Request, Ticket};
use crate::backend::Address;
use crate::error::Result;
use crate::memory::{self, AddressRange};
use crate::placement::{Owner, Piece, RangeId, Span, Stitch, Tag, find_in_row};
use crate::streams::Mark;

/// Windows may have this many mappings for each chunk, or `MIN_MAPPINGS` if that is more, before
/// the least recently used go.
const MAPPINGS_PER_CHUNK: usize = 4;
const MIN_MAPPINGS: usize = 8192;

/// How many of the longest free ranges `revisit` looks for a window's pieces in.
const REVISIT_RANGES: usize = 512;

#[derive(Clone, Copy, Debug)]
pub(crate) struct WindowId(u32);

/// What a window shows: its alignment, and its chunks in order.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key(usize, Vec<Serial>);

struct Window {
    addresses: AddressRange,
    /// The homes of the chunks that are mapped here.
    homes: Vec<Span>,
    /// The same, with neighbours joined.
    row: Vec<Span>,
    /// `None` for the old addresses of a vector, which are never used again.
    key: Option<Key>,
    /// The ranges at home of the block that is here now.
    pieces: Vec<RangeId>,
    /// When the last block here was freed. `None` while there is one.
    closed: Option<Mark>,
    last_use: u64,
}

#[derive(Default)]
pub(super) struct Windows {
    all: Slab<Window>,
    by_key: HashMap<Key, WindowId>,
    mappings: usize,
    clock: u64,
}

impl Windows {
    fn insert(&mut self, window: Window) -> WindowId {
        self.mappings += window.homes.len();
        let key = window.key.clone();
        let id = WindowId(self.all.insert(window) as u32);
        self.by_key.extend(key.map(|key| (key, id)));
        id
    }

    /// Takes over addresses where `homes` are mapped, to unmap them some time after `closed`.
    pub fn retire(&mut self, addresses: AddressRange, homes: Vec<Span>, closed: Mark) {
        let (row, key, pieces, last_use) = Default::default();
        self.insert(Window { addresses, homes, row, key, pieces, closed: Some(closed), last_use });
    }
}

impl Heap {
    /// Gathers the free ranges that `owner` could stitch into the block.
    pub(super) fn plan_stitch(
        &self,
        owner: Owner,
        request: Request,
        effort: Effort,
    ) -> Option<Stitch> {
        if !self.settings.can_remap() {
            return None;
        }
        let mut stitch = Stitch::new(request.len, request.align, self.settings.granule);
        let mut patience = effort.patience();
        for (range, span) in self.usable(owner) {
            let whole = self.chunks.whole(span);
            if let Some(whole) = whole {
                stitch.offer(range, span, whole);
            }
            patience -= usize::from(whole.is_none_or(|whole| whole.len == 0));
            if stitch.missing() == 0 || patience == 0 {
                break;
            }
        }
        Some(stitch)
    }

    /// Carries out a stitch if that takes no driver call.
    pub(super) fn restitch(
        &mut self,
        stitch: &Stitch,
        request: Request,
    ) -> Option<(Address, Ticket)> {
        if stitch.missing() > 0 {
            return None;
        }
        let pieces = stitch.pieces(None);
        if let [Piece { range, span }] = pieces[..]
            && span.start.is_multiple_of(request.align)
        {
            return Some((span.start, Ticket::Range(self.ranges.take(range, span, request.usage))));
        }
        let window = *self.windows.by_key.get(&self.key(&pieces, request))?;
        self.windows.all[window.0 as usize].closed.as_ref()?;
        Some(self.occupy(window, self.offset_of(pieces[0]), &pieces, request))
    }

    /// Puts the block in any empty window that shows enough free memory in a row.
    ///
    /// Sizes vary and equal holes swap roles, so a stitch planned afresh often differs from every
    /// earlier one, though one of those would do.
    pub(super) fn revisit(&mut self, owner: Owner, request: Request) -> Option<(Address, Ticket)> {
        // The window's mark will be this block's alone, so the last block's must not matter.
        let is_behind = |mark: &Mark| mark.is_known_passed() || self.is_own(owner, mark);
        let mut candidates = (self.windows.all.iter())
            .filter(|(_, window)| {
                window.addresses.span.len >= request.len
                    && window.key.as_ref().is_some_and(|key| key.0 >= request.align)
                    && window.closed.as_ref().is_some_and(is_behind)
            })
            .peekable();
        candidates.peek()?;
        let free = self.usable(owner).take(REVISIT_RANGES);
        let mut free: Vec<_> = free.map(|(range, span)| Piece { range, span }).collect();
        free.sort_unstable_by_key(|piece| piece.span.start);
        // The tightest, so that a step that repeats picks the same one each time.
        let mut candidates: Vec<_> = candidates.collect();
        candidates.sort_by_key(|(_, window)| window.addresses.span.len);
        let (id, offset, pieces) = candidates.into_iter().find_map(|(id, window)| {
            let (offset, pieces) = find_in_row(&window.row, &free, request.len, request.align)?;
            (self.crosses_chunks(pieces[0], request.len) && self.is_intact(window)).then_some((
                WindowId(id as u32),
                offset,
                pieces,
            ))
        })?;
        Some(self.occupy(id, offset, &pieces, request))
    }

    /// Whether a block of `len` bytes that starts with `first` runs on into another chunk.
    fn crosses_chunks(&self, first: Piece, len: usize) -> bool {
        let start = first.span.start;
        self.chunks.around(start).is_some_and(|chunk| chunk.home.end() - start < len)
    }

    /// Whether the window still shows the chunks that are now at its homes.
    fn is_intact(&self, window: &Window) -> bool {
        let serials = window.row.iter().flat_map(|&it| self.chunks.under(it)).map(|it| it.serial);
        window.key.as_ref().is_some_and(|key| serials.eq(key.1.iter().copied()))
    }

    /// Where a block that starts with `first` lies in a window made for it.
    fn offset_of(&self, first: Piece) -> usize {
        let start = first.span.start;
        self.chunks.around(start).map_or(0, |chunk| start - chunk.home.start)
    }

    /// Carries out a stitch in a new window, with new memory for what is missing.
    pub(super) fn stitch(
        &mut self,
        owner: Owner,
        stitch: &Stitch,
        request: Request,
    ) -> Result<(Address, Ticket)> {
        let new = match stitch.missing() {
            0 => None,
            len => Some(self.create_anywhere(len, self.cut_for(request.len), request.usage)?),
        };
        let pieces = stitch.pieces(new.map(|range| Piece { range, span: self.ranges.span(range) }));
        let window = self.open_window(&pieces, request).inspect_err(|_| {
            new.into_iter().for_each(|range| self.release_taken(range));
        })?;
        let placed = self.occupy(window, self.offset_of(pieces[0]), &pieces, request);
        if let Some(piece) = pieces.iter().find(|piece| Some(piece.range) == new) {
            self.ranges.truncate(piece.range, piece.span.len, Tag { owner, epoch: 0 });
        }
        Ok(placed)
    }

    #[cold]
    pub(super) fn close_window(&mut self, id: WindowId, tag: Tag) {
        let closed = self.mark(tag);
        let window = &mut self.windows.all[id.0 as usize];
        window.closed = closed;
        for piece in window.pieces.drain(..) {
            self.ranges.free(piece, tag);
        }
    }

    /// Unmaps empty windows, least recently used first, until at most `keep` mappings are left.
    pub(super) fn evict_windows(&mut self, keep: usize, wait: bool) -> Result<()> {
        let closed = self.windows.all.iter().filter_map(|(id, window)| {
            window.closed.clone().map(|mark| (window.last_use, id, mark))
        });
        let mut closed: Vec<_> = closed.collect();
        closed.sort_unstable_by_key(|&(last_use, ..)| last_use);
        for (_, id, mark) in closed {
            if (keep == 0 || self.windows.mappings > keep) && mark.reach(wait)? {
                let window = self.windows.all.remove(id);
                self.windows.mappings -= window.homes.len();
                window.key.and_then(|key| self.windows.by_key.remove(&key));
                self.chunks.unmap(&window.homes, window.addresses.span);
            }
        }
        Ok(())
    }

    /// Makes room in the cache before a window is added.
    pub(super) fn bound_windows(&mut self) -> Result<()> {
        let bound = MIN_MAPPINGS.max(MAPPINGS_PER_CHUNK * self.chunks.len());
        if self.windows.mappings > bound {
            self.evict_windows(bound / 4 * 3, false)
        } else {
            Ok(())
        }
    }

    /// Maps the chunks under `homes` side by side from the start of `addresses`, or else none.
    pub(super) fn show(&mut self, homes: &[Span], addresses: Span) -> Result<()> {
        self.device.retry_owed()?;
        (self.chunks.map_in_row(homes, addresses.start))
            .and_then(|end| {
                memory::open(&self.device, Span::between(addresses.start, end), &self.peers)
            })
            .inspect_err(|_| self.chunks.unmap(homes, addresses))
    }

    fn key(&self, pieces: &[Piece], request: Request) -> Key {
        let chunks = pieces.iter().flat_map(|piece| self.chunks.under(piece.span));
        Key(request.align.max(self.settings.granule), chunks.map(|chunk| chunk.serial).collect())
    }

    fn open_window(&mut self, pieces: &[Piece], request: Request) -> Result<WindowId> {
        self.bound_windows()?;
        let key = self.key(pieces, request);
        let chunks = pieces.iter().flat_map(|piece| self.chunks.under(piece.span));
        let homes: Vec<_> = chunks.map(|chunk| chunk.home).collect();
        let joined = homes.chunk_by(|left, right| left.end() == right.start);
        let row = joined.map(|run| Span::between(run[0].start, run[run.len() - 1].end())).collect();
        let addresses =
            AddressRange::reserve(&self.device, homes.iter().map(|it| it.len).sum(), key.0)?;
        self.show(&homes, addresses.span)?;
        let (pieces, closed, last_use) = Default::default();
        let window = Window { addresses, homes, row, key: Some(key), pieces, closed, last_use };
        Ok(self.windows.insert(window))
    }

    /// Takes `pieces` at home for a block in a window that shows them.
    ///
    /// The window is empty, and this block's stream follows the last one's, so the old mark can go.
    /// For a block that has a byte in each of the window's chunks, both go without saying: every
    /// block there crosses from one chunk into the next, and so overlaps this one.
    fn occupy(
        &mut self,
        id: WindowId,
        offset: usize,
        pieces: &[Piece],
        request: Request,
    ) -> (Address, Ticket) {
        self.windows.clock += 1;
        let window = &mut self.windows.all[id.0 as usize];
        debug_assert!(window.pieces.is_empty());
        (window.closed, window.last_use) = (None, self.windows.clock);
        // From the highest address down: a take leaves the range's id with what lies before it,
        // and two pieces may by now lie in one range.
        let mut pieces = pieces.to_vec();
        pieces.sort_unstable_by_key(|piece| std::cmp::Reverse(piece.span.start));
        window.pieces.extend(pieces.iter().map(|piece| match self.ranges.usage(piece.range) {
            Some(_) => piece.range,
            None => self.ranges.take(piece.range, piece.span, request.usage),
        }));
        (window.addresses.span.start + offset, Ticket::Window(id))
    }
}
