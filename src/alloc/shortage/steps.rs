//! What the pool tries after a miss, from the cheapest step to the most expensive.

use std::collections::VecDeque;
use std::time::Instant;

use crate::alloc::state::StreamState;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Attempt, HeapGuard, Reclaim};
use crate::placement::{Effort, Owner};
use crate::relocate;
use crate::small::Drain;
use crate::stream::{TagState, Timeout};
use crate::tuning::{
    COARSE_SPLIT_TIMEOUT, FEW_SLAB_BYTES, FEW_SLABS_SHARE, FEW_STREAMS, PAGE_TABLES,
    SHORTAGE_ROUNDS, SLAB_SHARE, SPLIT_TIMEOUT,
};

/// What a miss is for.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    /// The least memory that would do.
    pub len: usize,
    /// Which lists of small blocks to drain before the heap grows.
    pub drain: Drain,
    pub kind: Kind,
    /// The host may block, for the GPU or for other threads.
    pub may_wait: bool,
}

/// All but a plain request need new chunks, which no stitching can provide.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain,
    Dedicated,
    Wake,
}

impl Need {
    pub fn new(len: usize, drain: Drain) -> Self {
        Self { len, drain, kind: Kind::Plain, may_wait: true }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    OnCard,
    /// All else has failed, and host memory is to make up for what the card lacks.
    Overflow,
}

#[derive(Clone, Copy)]
enum Step {
    /// Use what is mapped already.
    Look,
    /// Take what has become free, without waiting.
    Collect,
    /// Drain the lists that are worth it, and then let the heap grow.
    Grow,
    DrainAll,
    /// Make streams wait on the GPU for the others that have used the blocks which they freed.
    WaitForRecordedStreams,
    /// Make this stream wait on the GPU for what the others have freed, one by one.
    BorrowFromAll,
    Borrow(Owner),
    /// Wait on the host for every free.
    WaitForAll,
    /// Release free chunks and idle addresses, so that others can be made.
    Release,
    Compact,
    /// Take what the card lacks from the host, and leave this much of the card's room alone.
    Overflow(usize),
}

/// What follows [`Step::Look`].
const STEPS: [Step; 8] = [
    Step::Collect,
    Step::Grow,
    Step::DrainAll,
    Step::WaitForRecordedStreams,
    Step::BorrowFromAll,
    Step::WaitForAll,
    Step::Release,
    Step::Compact,
];

/// The same for a request that overflows. The driver may refuse some of what it calls free, and
/// needs a little for page tables, so each try asks the card for less.
const OVERFLOW_STEPS: [Step; 5] = [
    Step::WaitForAll,
    Step::Compact,
    Step::Overflow(0),
    Step::Overflow(PAGE_TABLES),
    Step::Overflow(usize::MAX),
];

impl Step {
    fn effort(self) -> Effort {
        match self {
            Self::Look => Effort::Mapped,
            Self::Collect => Effort::Held,
            Self::Grow => Effort::Normal,
            _ => Effort::Exhaustive,
        }
    }

    fn is_last_resort(self) -> bool {
        matches!(self, Self::WaitForAll | Self::Release | Self::Compact | Self::Overflow(_))
    }

    fn attempt(self, timeout: Timeout) -> Attempt {
        let overflow = if let Self::Overflow(margin) = self { Some(margin) } else { None };
        Attempt { effort: self.effort(), timeout, overflow }
    }
}

/// Calls `try_with` after each step, until it no longer runs out of memory.
pub(super) fn take_steps<'a, T>(
    state: &StreamState,
    heap: &mut HeapGuard<'a>,
    need: Need,
    stage: Stage,
    try_with: impl FnMut(&mut HeapGuard<'a>, Attempt) -> Result<Option<T>>,
) -> Result<T> {
    let _change = state.tag.as_ref().map(TagState::begin_change);
    heap.requests += 1;
    heap.finally(
        |heap| Search { state, heap, need, stage }.run(try_with),
        |heap| heap.requests -= 1,
    )
}

struct Search<'s, 'a> {
    state: &'s StreamState,
    heap: &'s mut HeapGuard<'a>,
    need: Need,
    stage: Stage,
}

impl<'a> Search<'_, 'a> {
    fn run<T>(
        mut self,
        mut try_with: impl FnMut(&mut HeapGuard<'a>, Attempt) -> Result<Option<T>>,
    ) -> Result<T> {
        let Self { need, stage, .. } = self;
        self.check_awake()?;
        if need.len > self.heap.budget.capacity() && stage == Stage::OnCard {
            self.heap.budget.check_could_ever_fit(0, need.len)?;
        }
        let is_coarse = self.heap.policy.history.is_coarse();
        let deadline =
            Instant::now() + if is_coarse { COARSE_SPLIT_TIMEOUT } else { SPLIT_TIMEOUT };
        let (mut steps, mut failure) = (VecDeque::from([Step::Look]), None);
        // Round 0 is `Look` alone. Later ones repeat while other threads free or move memory, and
        // from round 2 on every step may block.
        for round in 0..=SHORTAGE_ROUNDS {
            while let Some(step) = steps.pop_front() {
                if matches!(step, Step::BorrowFromAll) {
                    let others = self.heap.donors(self.state.owner).into_iter().map(Step::Borrow);
                    steps = others.chain(steps).collect();
                    continue;
                }
                let timeout = match need.may_wait {
                    true if round > 1 || step.is_last_resort() => Timeout::Never,
                    true => Timeout::At(deadline),
                    false => Timeout::Brief,
                };
                let outcome = match self.take(step, failure.as_ref().map(Error::kind), timeout) {
                    Ok(true) => {
                        self.check_awake().and_then(|()| try_with(self.heap, step.attempt(timeout)))
                    }
                    outcome => outcome.map(|_| None),
                };
                match outcome {
                    Ok(Some(found)) => return Ok(found),
                    Err(error) if !error.is_out_of_memory() => return Err(error),
                    outcome => failure = outcome.err().or(failure),
                }
            }
            if round > 0 && !(need.may_wait && self.wait_for_other_threads()?) {
                break;
            }
            steps.extend(self.next_round()?);
        }
        Err(failure.unwrap_or_else(|| self.heap.budget.no_room()))
    }

    /// A sleep may begin whenever the lock has been let go.
    fn check_awake(&self) -> Result<()> {
        if self.need.kind == Kind::Wake { Ok(()) } else { self.state.check_awake() }
    }

    /// It fails if no step could help.
    fn next_round(&mut self) -> Result<&'static [Step]> {
        if self.stage == Stage::Overflow {
            return Ok(&OVERFLOW_STEPS);
        }
        let surely_live = self.heap.surely_on_card();
        self.heap.budget.check_could_ever_fit(surely_live, self.need.len)?;
        Ok(&STEPS)
    }

    /// Says whether another attempt is worth making. `lack` is why the last one failed.
    fn take(&mut self, step: Step, lack: Option<ErrorKind>, timeout: Timeout) -> Result<bool> {
        let (heap, need, owner) = (&mut *self.heap, self.need, self.state.owner);
        match step {
            Step::Look => heap.release_garbage(Timeout::Brief)?,
            Step::BorrowFromAll => {}
            Step::Collect => {
                heap.finish_briefly(FEW_STREAMS)?;
                heap.take_from_followed(owner, need.len);
                if heap.take_from_other_tags(owner, need.len) {
                    return Ok(true);
                }
                heap.reclaim(Reclaim::Bytes(need.len), Timeout::Brief)?;
                heap.collect_idle(owner, need.len)?;
            }
            Step::Grow => {
                // A drain moves slabs, and so changes which windows a repeating iteration needs.
                let held = heap.budget.held() + need.len;
                let few = (held / SLAB_SHARE).max(FEW_SLAB_BYTES.min(held / FEW_SLABS_SHARE));
                if heap.space.ranges.in_slabs() > few || need.drain == Drain::All {
                    heap.drain_some(need.drain, FEW_STREAMS);
                    heap.collect_idle(owner, need.len)?;
                }
            }
            Step::DrainAll => {
                if lack == Some(ErrorKind::CardFull) {
                    heap.budget.look_at_card()?;
                }
                heap.drain_some(Drain::All, usize::MAX);
                heap.reclaim(Reclaim::All, Timeout::Brief)?;
                heap.collect(owner, Timeout::Brief)?;
            }
            Step::WaitForRecordedStreams => heap.finish_on_gpu()?,
            Step::Borrow(other) => return heap.borrow(owner, other),
            Step::WaitForAll => heap.wait_for_frees(timeout)?,
            Step::Release => {
                let could_stitch = heap.settings.can_remap() && need.kind == Kind::Plain;
                if could_stitch && lack == Some(ErrorKind::Limit) {
                    return Ok(false);
                }
                // The last attempt may have joined free ranges to the asking stream's.
                heap.collect(Owner::ANYONE, timeout)?;
                heap.release_free(timeout)?;
            }
            Step::Compact => {
                // Once the whole-chunk rule holds, there is nothing to compact.
                let could_help = heap.settings.may_compact && !heap.space.keeps_large_chunks_whole;
                if !could_help || !need.may_wait || heap.streams.is_any_capturing()? {
                    return Ok(false);
                }
                match relocate::compact(heap, &self.state.shared.own_stream) {
                    Err(error) if error.kind() == ErrorKind::Exported => return Ok(false),
                    outcome => outcome?,
                }
            }
            Step::Overflow(_) => {
                heap.release_garbage(timeout)?;
                heap.budget.look_at_card()?;
            }
        }
        Ok(true)
    }

    /// Says whether other threads have freed or moved memory that the last wait missed, and lets
    /// one of their jobs finish.
    fn wait_for_other_threads(&mut self) -> Result<bool> {
        let heap = &mut *self.heap;
        let is_new = !heap.deferred.is_empty() || !heap.donors(Owner::ANYONE).is_empty();
        let jobs = heap.jobs;
        // Until fewer are running, if any were.
        heap.wait_for_jobs(|heap| heap.jobs >= jobs.max(1));
        self.check_awake().map(|()| is_new || jobs > 0)
    }
}
