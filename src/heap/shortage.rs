//! What the heap tries, from cheap to dear, between a miss and an out-of-memory error.

use std::time::{Duration, Instant};

use super::blocks::Attempt;
use super::state::HeapGuard;
use crate::bytes::MIB;
use crate::classes::Drain;
use crate::error::{ErrorKind, Result};
use crate::placement::{Effort, Owner};
use crate::streams::Patience;

/// Slabs are not worth draining while the pool can grow, if they are under this fraction of it. Nor
/// if they are about what one thread needs to use every size class, unless the pool is tiny.
const SLAB_SHARE: usize = 128;
const FEW_SLABS: usize = 32 * MIB;

/// While there is room, a request polls this long for the fence of a large chunk that it would
/// break, and then goes round the chunk. Going round holds more memory and settles later, whereas
/// polling costs a busy GPU nothing.
const PATIENCE_WITH_ROOM: Duration = Duration::from_millis(2);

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
}

#[derive(Clone, Copy)]
enum Step {
    /// Take what has become free, without waiting.
    Collect,
    /// Drain the lists that are worth it, and then let the heap grow.
    Grow,
    DrainAll,
    /// Make streams wait on the GPU for the guests of blocks that they have freed.
    WaitForGuests,
    /// Make this stream wait on the GPU for what another has freed.
    Borrow(Owner),
    /// Wait on the host for every free.
    WaitForAll,
    /// Release free chunks and idle addresses, so that others can be made.
    Release,
    Compact,
}

impl HeapGuard<'_> {
    /// Repeats `try_with` with ever more memory at its disposal, until it no longer runs out.
    pub fn obtain<T>(
        &mut self,
        need: Need,
        mut try_with: impl FnMut(&mut Self, Attempt) -> Result<Option<T>>,
    ) -> Result<T> {
        self.check_awake()?;
        if need.len > self.budget.capacity() {
            self.budget.check_hope(0, need.len)?;
        }
        let (short, long) = match need.may_wait {
            true => (Patience::Until(Instant::now() + PATIENCE_WITH_ROOM), Patience::Endless),
            false => (Patience::Brief, Patience::Brief),
        };
        let mut failure = match try_with(self, Attempt { effort: Effort::Mapped, patience: short })
        {
            Ok(Some(found)) => return Ok(found),
            Err(error) if !error.is_out_of_memory() => return Err(error),
            outcome => outcome.err(),
        };
        for round in 0..ROUNDS {
            let surely_live = self.streams.iter().map(|record| record.live).sum();
            self.budget.check_hope(surely_live, need.len)?;
            for step in self.steps(need.owner).into_iter().skip(if round == 0 { 0 } else { 2 }) {
                let lack = failure.as_ref().map(|error| error.kind());
                let (effort, patience) = match step {
                    Step::Collect => (Effort::Held, short),
                    Step::Grow => (Effort::Normal, short),
                    Step::DrainAll | Step::WaitForGuests | Step::Borrow(_) => {
                        (Effort::Exhaustive, if round == 0 { short } else { long })
                    }
                    Step::WaitForAll | Step::Release | Step::Compact => (Effort::Exhaustive, long),
                };
                let is_worth_trying = self.take_step(step, need, lack, long);
                let attempt = Attempt { effort, patience };
                match is_worth_trying
                    .and_then(|is| if is { try_with(self, attempt) } else { Ok(None) })
                {
                    Ok(Some(found)) => return Ok(found),
                    Err(error) if !error.is_out_of_memory() => return Err(error),
                    outcome => failure = outcome.err().or(failure),
                }
            }
            if !need.may_wait || !self.is_in_flux() {
                break;
            }
            let jobs = self.jobs.max(1);
            self.wait_for_jobs(|heap| heap.jobs >= jobs);
            self.check_awake()?;
        }
        Err(failure.unwrap_or_else(|| self.budget.no_room()))
    }

    /// Makes all that has been freed safe for anyone, captures and graphs aside.
    pub(super) fn wait_for_frees(&mut self, patience: Patience) -> Result<()> {
        self.finish_on_host(patience)?;
        self.drain_all(Drain::All);
        self.trim_slabs();
        self.shrink_reservations();
        self.take_back_spares(usize::MAX, patience)?;
        self.collect(Owner::ANYONE, patience)
    }

    fn steps(&self, asking: Owner) -> Vec<Step> {
        let first = [Step::Collect, Step::Grow, Step::DrainAll, Step::WaitForGuests];
        let others = self.streams.public(asking).map(|record| Step::Borrow(record.owner));
        let last = [Step::WaitForAll, Step::Release, Step::Compact];
        first.into_iter().chain(others).chain(last).collect()
    }

    /// Says whether another attempt is worth making. `lack` is why the last one failed.
    fn take_step(
        &mut self,
        step: Step,
        need: Need,
        lack: Option<ErrorKind>,
        patience: Patience,
    ) -> Result<bool> {
        match step {
            Step::Collect => {
                self.finish_on_host(Patience::Brief)?;
                self.take_back_spares(need.len, Patience::Brief)?;
                self.collect(need.owner, Patience::Brief)?;
            }
            Step::Grow => {
                // A drain moves slabs, and so changes which windows a repeating step needs.
                let held = self.budget.held() + need.len;
                if self.slab_bytes() > (held / SLAB_SHARE).max(FEW_SLABS.min(held / 8)) {
                    self.drain_all(need.drain);
                    self.collect(need.owner, Patience::Brief)?;
                }
            }
            Step::DrainAll => {
                if lack == Some(ErrorKind::CardFull) {
                    self.budget.look_at_card()?;
                }
                self.drain_all(Drain::All);
                self.take_back_spares(usize::MAX, Patience::Brief)?;
                self.collect(need.owner, Patience::Brief)?;
            }
            Step::WaitForGuests => self.finish_on_gpu()?,
            Step::Borrow(other) => return self.borrow(need.owner, other),
            Step::WaitForAll => self.wait_for_frees(patience)?,
            Step::Release => {
                let could_stitch = self.settings.can_remap() && !need.is_dedicated;
                if could_stitch && lack == Some(ErrorKind::Limit) {
                    return Ok(false);
                }
                // The last attempt may have joined free ranges to the asking stream's.
                self.collect(Owner::ANYONE, patience)?;
                self.release_free(patience)?;
            }
            Step::Compact => {
                let could_help = self.settings.may_compact && !self.books.keeps_large_chunks_whole;
                if !could_help || !need.may_wait || self.is_any_capturing()? {
                    return Ok(false);
                }
                self.compact()?;
                self.check_awake()?;
            }
        }
        Ok(true)
    }

    /// Whether other threads have memory on its way to the free lists that a wait has missed.
    fn is_in_flux(&self) -> bool {
        let has_freed = |owner| self.books.ranges.free_bytes(owner) > 0;
        let mut public = self.streams.public(Owner::ANYONE);
        self.jobs > 0 || self.deferred.len() > 0 || public.any(|record| has_freed(record.owner))
    }
}
