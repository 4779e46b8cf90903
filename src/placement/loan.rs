//! The part of the books that one stream's warm blocks need, while that stream has it.

use std::sync::Arc;

use super::chunks::Chunks;
use super::list::{NodeId, RangeList, Use};
use super::precedents::{Case, Place, Precedents};
use super::span::{Span, WIDE_UNIT, round_up};
use super::tag::Epoch;

pub struct Loan {
    pub(super) list: Box<RangeList>,
    /// `None` if blocks may share large chunks. Those under the list do not change meanwhile.
    pub(super) chunks: Option<Arc<Chunks>>,
    pub(super) precedents: Precedents,
    pub(super) in_slabs: usize,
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

    pub fn freed(bytes: usize) -> Self {
        Self { made: 0, freed: 1, bytes: -(bytes as isize) }
    }
}

impl Loan {
    /// The best fit or its precedent, if the policy would have nothing to add.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize) -> Option<(usize, NodeId)> {
        let (chunks, precedents, in_slabs) =
            (self.chunks.as_deref(), &self.precedents, self.in_slabs);
        let splits = |edge| chunks.is_some_and(|it| it.is_inside_large(edge));
        let suits = |span: Span, taken: usize, is_front: bool| {
            span.start.is_multiple_of(WIDE_UNIT)
                && !splits(span.end())
                && (is_front || !splits(span.start))
                && precedents.of(Case { first_choice: span, in_use: taken - in_slabs }).is_empty()
        };
        let len = round_up(bytes, WIDE_UNIT);
        let found = self.list.take_best(len, suits).or_else(|| self.follow_precedent(len))?;
        self.traffic.made += 1;
        self.traffic.bytes += bytes as isize;
        Some(found)
    }

    #[inline(never)]
    fn follow_precedent(&mut self, len: usize) -> Option<(usize, NodeId)> {
        let list = &mut *self.list;
        let first_choice = list.place(list.best_fit(len)?, len);
        let case = Case { first_choice, in_use: list.totals.taken - self.in_slabs };
        let &Place::Home(start) = self.precedents.of(case).first()? else { return None };
        let span = Span { start, len };
        let range = list.shortest(len).find(|&it| list.span(it).covers(span))?;
        let splits = |edge| self.chunks.as_ref().is_some_and(|it| it.is_inside_large(edge));
        (!splits(start) && !splits(span.end())).then(|| (start, list.take(range, span, Use::Block)))
    }

    #[inline(always)]
    pub fn free(&mut self, range: NodeId, bytes: usize, epoch: Epoch) {
        self.traffic.freed += 1;
        self.traffic.bytes -= bytes as isize;
        self.list.free(range, epoch);
    }
}
