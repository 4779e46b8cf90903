//! Walks the heap to say where its bytes are, and whether its books agree.

use super::Heap;
use crate::placement::{Owner, RangeId, Span, Use};

/// A stretch of a pool's memory with one use. See [`Pool::layout`](crate::Pool::layout).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// Where the pool keeps its books for this memory. A stitched block or a vector is handed out
    /// at another address, and shows here as its pieces.
    pub address: u64,
    /// Its length in bytes.
    pub len: usize,
    /// What it holds.
    pub kind: ExtentKind,
}

/// What an [`Extent`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExtentKind {
    /// A large block, or a piece of one.
    Block,
    /// Small blocks of one size.
    Slab,
    /// A chunk of a vector.
    Vector,
    /// Nothing.
    Free,
}

/// Bytes by what they are doing.
#[derive(Default)]
pub(crate) struct Survey {
    /// In large blocks and in vectors' capacity. Slabs count for themselves.
    pub in_use: usize,
    pub cached: usize,
    pub private: usize,
    pub waiting: usize,
    pub stranded: usize,
}

impl Heap {
    pub fn layout(&self) -> Vec<Extent> {
        let extent = |range| {
            let Span { start, len } = self.ranges.span(range);
            let kind = match self.ranges.usage(range) {
                Some(Use::Block) => ExtentKind::Block,
                Some(Use::Slab) => ExtentKind::Slab,
                Some(Use::Vector) => ExtentKind::Vector,
                None => ExtentKind::Free,
            };
            Extent { address: start as u64, len, kind }
        };
        self.backed().into_iter().map(extent).collect()
    }

    pub fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        let all = self.backed();
        let is_open = |&range: &RangeId| {
            self.ranges.usage(range).is_none() && !self.is_private(self.ranges.tag(range).owner)
        };
        let are_joined = |a: &RangeId, b: &RangeId| {
            is_open(a) && is_open(b) && self.ranges.neighbours(*a)[1] == Some(*b)
        };
        // Free neighbours of different streams still make a chunk wholly free between them.
        for run in all.chunk_by(are_joined) {
            let span = Span::between(
                self.ranges.span(run[0]).start,
                self.ranges.span(run[run.len() - 1]).end(),
            );
            match self.ranges.usage(run[0]) {
                Some(Use::Block | Use::Vector) => survey.in_use += span.len,
                Some(Use::Slab) => {}
                None if !is_open(&run[0]) => survey.private += span.len,
                None => self.survey_free(run, span, &mut survey),
            }
        }
        let spare = self.spare_in_growables();
        survey.in_use -= spare;
        survey.cached += spare;
        let listed: usize = all.iter().map(|&range| self.ranges.span(range).len).sum();
        // What a failed release has left with us.
        survey.waiting += self.device.held().saturating_sub(listed);
        survey
    }

    fn survey_free(&self, run: &[RangeId], span: Span, survey: &mut Survey) {
        let whole = self.chunks.whole(span).unwrap_or(Span { len: 0, ..span });
        survey.stranded += span.len - whole.len;
        for &range in run {
            let tag = self.ranges.tag(range);
            // No stream can use what a departed one freed until its last fence has passed.
            let waits =
                self.has_left(tag.owner) && self.mark(tag).is_some_and(|it| !it.is_known_passed());
            let len = self.ranges.span(range).intersect(whole).len;
            *(if waits { &mut survey.waiting } else { &mut survey.cached }) += len;
        }
    }

    /// Names the first rule that is broken, if any is.
    pub fn check(&self) -> Result<(), &'static str> {
        self.ranges.check()?;
        if self.is_asleep() {
            return Ok(());
        }
        let mut listed = 0;
        for range in self.backed() {
            let span = self.ranges.span(range);
            let is_vector = self.ranges.usage(range) == Some(Use::Vector);
            let mapped = self.chunks.under(span).filter(|it| is_vector || it.is_mapped_at_home());
            if mapped.map(|chunk| chunk.home.intersect(span).len).sum::<usize>() != span.len {
                return Err("a range is not backed by mapped chunks");
            }
            listed += span.len;
        }
        let blurred =
            self.chunks.iter().filter(|chunk| chunk.edges > 0).map(|chunk| chunk.home.len);
        let in_chunks: usize = self.chunks.iter().map(|chunk| chunk.home.len).sum();
        let is_all_held = in_chunks == self.device.held() || self.device.check_owed().is_err();
        let rules = [
            (in_chunks == listed, "a chunk lies under vacant addresses"),
            (is_all_held, "held bytes are miscounted"),
            (blurred.sum::<usize>() == self.blurred, "blurred bytes are miscounted"),
            (self.device.held() <= self.settings.limit, "the limit is passed"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(rule))
    }

    /// The ranges with memory behind them, by address.
    fn backed(&self) -> Vec<RangeId> {
        let mut all = self.ranges.all();
        all.retain(|&it| {
            self.ranges.usage(it).is_some() || self.ranges.tag(it).owner != Owner::VACANT
        });
        all
    }
}
