//! What the pool tries, from cheap to dear, between a miss and an out-of-memory error.

use super::lane::{Lane, Role};
use super::state::State;
use crate::classes::Drain;
use crate::error::{Error, ErrorKind, Result};
use crate::heap::Effort;
use crate::placement::Owner;

/// Slabs that are under this fraction of the pool are not worth draining while it can grow.
const SLAB_SHARE: usize = 128;

/// What a miss is for.
#[derive(Clone, Copy)]
pub(super) struct Need {
    /// The least memory that would do.
    pub len: usize,
    /// Which caches to drain before the heap grows.
    pub drain: Drain,
    /// Whether it needs chunks of the right size, which no stitching can provide.
    pub is_picky: bool,
}

#[derive(Clone, Copy)]
enum Remedy {
    /// Take what has become free, without any waiting.
    Gather,
    /// Drain the caches that are worth it, and then let the heap grow.
    Grow,
    DrainAll,
    /// Make streams wait on the GPU for the guests of blocks that they have freed.
    JoinGuests,
    /// Make this stream wait on the GPU for what another has freed.
    Borrow(Owner),
    /// Block the host until every free has passed.
    Wait,
    /// Release free chunks and idle addresses, so that others can be made.
    Trim,
    Compact,
}

pub(super) fn asleep() -> Error {
    Error::new(ErrorKind::Asleep, "the pool is asleep: wake it first")
}

impl State {
    /// Repeats `attempt` with ever more memory at its disposal, until it no longer runs out.
    pub(super) fn obtain<T>(
        &mut self,
        lane: &Lane,
        need: Need,
        attempt: impl FnMut(&mut Self, Effort) -> Result<Option<T>>,
    ) -> Result<T> {
        self.escalate(lane, need, attempt).map_err(|error| self.explain(error, need.len))
    }

    /// Adds the pool's figures to an out-of-memory error.
    pub(super) fn explain(&self, mut error: Error, requested: usize) -> Error {
        if let Some(shortage) = error.shortage_mut() {
            let stats = self.stats();
            (shortage.requested, shortage.live) = (requested, stats.live);
            (shortage.held, shortage.stranded) = (stats.held, stats.stranded);
        }
        error
    }

    fn escalate<T>(
        &mut self,
        lane: &Lane,
        need: Need,
        mut attempt: impl FnMut(&mut Self, Effort) -> Result<Option<T>>,
    ) -> Result<T> {
        if self.heap.is_asleep() {
            return Err(asleep());
        }
        let mut failure = match attempt(self, Effort::Mapped) {
            Ok(Some(found)) => return Ok(found),
            Err(error) if !error.is_out_of_memory() => return Err(error),
            _ => Error::out_of_memory(ErrorKind::CardFull, 0),
        };
        let surely_live = self.heap.in_use() - self.slab_bytes() - self.deferred_bytes();
        self.heap.check_hope(surely_live, need.len)?;

        let others = self.heap.public_tenants().into_iter().filter(|&other| other != lane.owner);
        let remedies =
            [Remedy::Gather, Remedy::Grow, Remedy::DrainAll, Remedy::JoinGuests].into_iter();
        let remedies = remedies.chain(others.map(Remedy::Borrow));
        for remedy in remedies.chain([Remedy::Wait, Remedy::Trim, Remedy::Compact]) {
            if !self.apply(remedy, lane, need, failure.kind())? {
                continue;
            }
            let effort = match remedy {
                Remedy::Gather => Effort::Held,
                Remedy::Grow => Effort::Normal,
                _ => Effort::Exhaustive,
            };
            match attempt(self, effort) {
                Ok(Some(found)) => return Ok(found),
                Err(error) if !error.is_out_of_memory() => return Err(error),
                outcome => failure = outcome.err().unwrap_or(failure),
            }
        }
        Err(failure)
    }

    /// Says whether another attempt is worth making.
    fn apply(&mut self, remedy: Remedy, lane: &Lane, need: Need, lack: ErrorKind) -> Result<bool> {
        match remedy {
            Remedy::Gather => {
                self.finish_passed(false)?;
                self.heap.reclaim_spares(need.len, false)?;
                self.heap.collect(lane.owner)?;
            }
            Remedy::Grow => {
                // A drain moves slabs, and so changes which windows a repeating step needs.
                if self.slab_bytes() > (self.heap.device().held() + need.len) / SLAB_SHARE {
                    self.drain(need.drain);
                    self.heap.collect(lane.owner)?;
                }
            }
            Remedy::DrainAll => {
                if lack == ErrorKind::CardFull {
                    self.heap.look_at_card()?;
                }
                self.drain(Drain::All);
                self.heap.reclaim_spares(usize::MAX, false)?;
                self.heap.collect(lane.owner)?;
            }
            Remedy::JoinGuests => self.finish_on_gpu()?,
            Remedy::Borrow(other) => {
                // Any other lane cannot wait on the GPU, or would keep all that it borrowed.
                let can_borrow = matches!(lane.role, Role::Stream)
                    && !lane.raw.has_capturer()
                    && !lane.raw.is_capturing()?;
                return Ok(can_borrow && self.heap.borrow(lane.owner, &lane.raw, other)?);
            }
            Remedy::Wait => self.wait_for_frees()?,
            Remedy::Trim => {
                if lack == ErrorKind::Limit && !need.is_picky && self.heap.settings.can_remap() {
                    return Ok(false);
                }
                self.heap.trim()?;
            }
            Remedy::Compact => {
                if !lane.shared.compacts_when_short || self.is_any_capturing()? {
                    return Ok(false);
                }
                lane.shared.compact(self)?;
            }
        }
        Ok(true)
    }

    fn slab_bytes(&self) -> usize {
        self.accounts().map(|account| account.cache.slab_bytes()).sum()
    }

    /// Blocks until all that has been freed is safe for anyone, captures and graphs aside.
    pub(super) fn wait_for_frees(&mut self) -> Result<()> {
        self.finish_passed(true)?;
        self.drain(Drain::All);
        self.shed_surpluses();
        self.heap.reclaim_spares(usize::MAX, true)?;
        self.heap.wait_for_tenants()
    }

    pub(super) fn trim(&mut self) -> Result<()> {
        if self.heap.is_asleep() {
            return Ok(());
        }
        self.wait_for_frees()?;
        self.heap.trim()
    }
}
