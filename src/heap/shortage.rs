//! What the heap tries, from cheap to dear, between a miss and an out-of-memory error.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::blocks::Attempt;
use super::budget::PAGE_TABLES;
use super::lock::HeapGuard;
use super::share::FEW_STREAMS;
use super::state::Heap;
use crate::bytes::MIB;
use crate::error::{Error, ErrorKind, Result};
use crate::placement::{Effort, Owner};
use crate::small::Drain;
use crate::stream::Timeout;

/// Slabs are not worth draining while the pool can grow, if they are under this fraction of it. Nor
/// if they are about what one thread needs to use every size class, unless the pool is tiny.
const SLAB_SHARE: usize = 128;
const FEW_SLABS: usize = 32 * MIB;

/// While there is room, a request polls this long for the fence of a large chunk that it would
/// break, and then goes round the chunk. Going round holds more memory and settles later, whereas
/// polling costs a busy GPU nothing.
const TIMEOUT_WITH_ROOM: Duration = Duration::from_millis(2);

/// The same in a thrifty pool, which breaks chunks so seldom that its GPU would then run dry.
const THRIFTY_TIMEOUT: Duration = Duration::from_micros(250);

/// How often a request starts again because other threads freed or moved memory while it waited.
const ROUNDS: usize = 16;

/// What a miss is for.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    pub owner: Owner,
    /// The least memory that would do.
    pub len: usize,
    /// Which lists of small blocks to drain before the heap grows.
    pub drain: Drain,
    /// It needs a new chunk, which no stitching can provide.
    pub is_dedicated: bool,
    /// The host may block, for the GPU or for other threads.
    pub may_wait: bool,
    /// All else has failed, and host memory is to make up for what the card lacks.
    pub overflows: bool,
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
    /// Make streams wait on the GPU for the guests of blocks that they have freed.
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

/// What follows a look.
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
        let overflow = if let Self::Overflow(spared) = self { Some(spared) } else { None };
        Attempt { effort: self.effort(), timeout, overflow }
    }
}

impl HeapGuard<'_> {
    /// Repeats `try_with` with ever more memory at its disposal, until it no longer runs out.
    pub fn obtain<T>(
        &mut self,
        need: Need,
        try_with: impl FnMut(&mut Self, Attempt) -> Result<Option<T>>,
    ) -> Result<T> {
        self.vectors.requests += 1;
        let outcome = self.take_steps(need, try_with);
        self.vectors.requests -= 1;
        outcome
    }

    fn take_steps<T>(
        &mut self,
        need: Need,
        mut try_with: impl FnMut(&mut Self, Attempt) -> Result<Option<T>>,
    ) -> Result<T> {
        self.check_awake()?;
        if need.len > self.budget.capacity() && !need.overflows {
            self.budget.check_hope(0, need.len)?;
        }
        let is_coarse = self.policy.history.is_coarse();
        let deadline = Instant::now() + if is_coarse { THRIFTY_TIMEOUT } else { TIMEOUT_WITH_ROOM };
        let (mut steps, mut failure) = (VecDeque::from([Step::Look]), None);
        for round in 0..=ROUNDS {
            while let Some(step) = steps.pop_front() {
                if matches!(step, Step::BorrowFromAll) {
                    let others = self.donors(need.owner).into_iter().map(Step::Borrow);
                    steps = others.chain(steps).collect();
                    continue;
                }
                let is_short = round > 1 || step.is_last_resort();
                let timeout = match need.may_wait {
                    true if is_short => Timeout::Never,
                    true => Timeout::At(deadline),
                    false => Timeout::Brief,
                };
                let lack = failure.as_ref().map(Error::kind);
                let outcome = self.take_step(step, need, lack, timeout).and_then(|is_worth_it| {
                    if is_worth_it { try_with(self, step.attempt(timeout)) } else { Ok(None) }
                });
                match outcome {
                    Ok(Some(found)) => return Ok(found),
                    Err(error) if !error.is_out_of_memory() => return Err(error),
                    outcome => failure = outcome.err().or(failure),
                }
            }
            if round > 0 && !(need.may_wait && self.wait_for_other_threads()?) {
                break;
            }
            if need.overflows {
                steps.extend(OVERFLOW_STEPS);
            } else {
                let surely_live = self.streams.live().saturating_sub(self.overflow.taken());
                self.budget.check_hope(surely_live, need.len)?;
                steps.extend(STEPS);
            }
        }
        Err(failure.unwrap_or_else(|| self.budget.no_room()))
    }

    /// Makes all that has been freed safe for anyone, captures and graphs aside.
    pub(super) fn wait_for_frees(&mut self, timeout: Timeout) -> Result<()> {
        self.finish_on_host(timeout)?;
        self.drain_some(Drain::All, usize::MAX);
        self.trim_slabs();
        self.shrink_reservations();
        self.take_back_spares(usize::MAX, timeout)?;
        self.collect(Owner::ANYONE, timeout)
    }

    /// The streams but `asking` that have free memory which others may take.
    pub(super) fn donors(&mut self, asking: Owner) -> Vec<Owner> {
        let Heap { space, streams, .. } = &mut **self;
        let mut donors = space.ranges.some_donors(usize::MAX, |it| streams.is_public(it));
        donors.retain(|&it| it != asking);
        donors.sort_unstable();
        donors
    }

    /// Says whether another attempt is worth making. `lack` is why the last one failed.
    fn take_step(
        &mut self,
        step: Step,
        need: Need,
        lack: Option<ErrorKind>,
        timeout: Timeout,
    ) -> Result<bool> {
        match step {
            Step::Look => self.release_overflow(Timeout::Brief)?,
            Step::BorrowFromAll => {}
            Step::Collect => {
                self.finish_briefly(FEW_STREAMS)?;
                self.take_back_spares(need.len, Timeout::Brief)?;
                self.collect_idle(need.owner, need.len)?;
            }
            Step::Grow => {
                // A drain moves slabs, and so changes which windows a repeating step needs.
                let held = self.budget.held() + need.len;
                if self.space.ranges.in_slabs() > (held / SLAB_SHARE).max(FEW_SLABS.min(held / 8)) {
                    self.drain_some(need.drain, FEW_STREAMS);
                    self.collect_idle(need.owner, need.len)?;
                }
            }
            Step::DrainAll => {
                if lack == Some(ErrorKind::CardFull) {
                    self.budget.look_at_card()?;
                }
                self.drain_some(Drain::All, usize::MAX);
                self.take_back_spares(usize::MAX, Timeout::Brief)?;
                self.collect(need.owner, Timeout::Brief)?;
            }
            Step::WaitForRecordedStreams => self.finish_on_gpu()?,
            Step::Borrow(other) => return self.borrow(need.owner, other),
            Step::WaitForAll => self.wait_for_frees(timeout)?,
            Step::Release => {
                let could_stitch = self.settings.can_remap() && !need.is_dedicated;
                if could_stitch && lack == Some(ErrorKind::Limit) {
                    return Ok(false);
                }
                // The last attempt may have joined free ranges to the asking stream's.
                self.collect(Owner::ANYONE, timeout)?;
                self.release_free(timeout)?;
            }
            Step::Compact => {
                let could_help = self.settings.may_compact && !self.space.keeps_large_chunks_whole;
                if !could_help || !need.may_wait || self.is_any_capturing()? {
                    return Ok(false);
                }
                match self.compact() {
                    Err(error) if error.kind() == ErrorKind::Exported => return Ok(false),
                    outcome => outcome.and_then(|()| self.check_awake())?,
                }
            }
            Step::Overflow(_) => {
                self.release_overflow(timeout)?;
                self.budget.look_at_card()?;
            }
        }
        Ok(true)
    }

    /// Says whether other threads have freed or moved memory that the last wait missed, and lets
    /// one of their jobs finish.
    fn wait_for_other_threads(&mut self) -> Result<bool> {
        let is_new = !self.deferred.is_empty() || !self.donors(Owner::ANYONE).is_empty();
        let jobs = self.jobs;
        self.wait_for_jobs(|heap| heap.jobs >= jobs.max(1));
        self.check_awake().map(|()| is_new || jobs > 0)
    }
}
