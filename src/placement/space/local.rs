//! A local heap: one stream's free list and hints, while that stream has them checked out.
//!
//! The list links to no other, so checking it out moves one pointer and copies nothing.

use std::iter;
use std::sync::Arc;

use super::chunks::Chunks;
use super::hints::{HintKey, Hints, Place};
use crate::placement::ranges::{NodeId, RangeList, Use};
use crate::placement::stamp::Epoch;
use crate::span::{Span, WIDE_UNIT, round_up};

pub struct LocalHeap {
    pub list: Box<RangeList>,
    /// `None` if blocks may share large chunks. Those under the list do not change meanwhile.
    pub chunks: Option<Arc<Chunks>>,
    pub hints: Hints,
    pub in_slabs: usize,
    pub traffic: Traffic,
}

/// The blocks that came and went.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub made: usize,
    pub freed: usize,
    /// The change in the bytes asked for.
    pub bytes: isize,
}

impl Traffic {
    pub fn made(bytes: usize) -> Self {
        Self { made: 1, freed: 0, bytes: bytes as isize }
    }

    #[inline(always)]
    fn note_made(&mut self, bytes: usize) {
        self.made += 1;
        self.bytes += bytes as isize;
    }

    /// A block that has changed its size.
    pub fn resized(from: usize, to: usize) -> Self {
        Self { made: 0, freed: 0, bytes: to as isize - from as isize }
    }

    pub fn freed(bytes: usize) -> Self {
        Self { made: 0, freed: 1, bytes: -(bytes as isize) }
    }
}

impl LocalHeap {
    /// The front of the best fit, if the policy would have nothing to add.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize) -> Option<(usize, NodeId)> {
        let (chunks, hints) = (self.chunks.as_deref(), &self.hints);
        let suits = |span: Span| {
            span.start.is_multiple_of(WIDE_UNIT)
                && !chunks.is_some_and(|it| it.is_inside_large(span.end()))
                && !hints.may_have(span)
        };
        let Some(found) = self.list.take_best(round_up(bytes, WIDE_UNIT), suits) else {
            return self.take_elsewhere(bytes);
        };
        self.traffic.note_made(bytes);
        Some(found)
    }

    /// The place of the block's first hint, or else its first choice, wherever in a range.
    #[cold]
    #[inline(never)]
    fn take_elsewhere(&mut self, bytes: usize) -> Option<(usize, NodeId)> {
        let (list, len) = (&mut *self.list, round_up(bytes, WIDE_UNIT));
        let best = list.best_fit(len)?;
        let first_choice = list.place(best, len);
        let key = HintKey { first_choice, in_use: list.totals.taken - self.in_slabs };
        let span = match self.hints.of(key).first() {
            None => first_choice,
            Some(&Place::Primary(start)) => Span { start, len },
            Some(Place::Window(_)) => return None,
        };
        let splits = |edge| self.chunks.as_ref().is_some_and(|it| it.is_inside_large(edge));
        let range =
            iter::once(best).chain(list.shortest(len)).find(|&it| list.span(it).covers(span))?;
        if !span.start.is_multiple_of(WIDE_UNIT) || splits(span.start) || splits(span.end()) {
            return None;
        }
        self.traffic.note_made(bytes);
        Some((span.start, list.take(range, span, Use::Block)))
    }

    #[inline(always)]
    pub fn free(&mut self, range: NodeId, bytes: usize, epoch: Epoch) {
        self.traffic.freed += 1;
        self.traffic.bytes -= bytes as isize;
        self.list.free(range, epoch);
    }
}
