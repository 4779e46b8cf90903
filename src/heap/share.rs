//! Moves free memory from one stream to another, always behind a fence.

use super::lock::HeapGuard;
use super::state::Heap;
use crate::error::Result;
use crate::placement::{Owner, Stamp, Totals};
use crate::stream::{Record, Role, Timeout};

/// How many streams a step looks at, unless memory is short. So a miss is quick among any number.
pub(super) const FEW_STREAMS: usize = 64;

/// Other streams are in the way once this fraction of the pool is theirs, free and still in use.
const CONTENTION: usize = 8;

/// While all but one stream have less than this fraction of the pool between them, sharing would
/// save little, and would cut up the main stream's memory.
const SIDE_SHARE: usize = 8;

/// In a pool that holds less than this fraction of what it could, a fence at every turn of two
/// streams costs more than the memory that it saves.
const SMALL_POOL: usize = 256;

impl HeapGuard<'_> {
    /// Gives anyone what streams other than `asking` have freed, if it passes within `timeout`.
    pub(super) fn collect(&mut self, asking: Owner, timeout: Timeout) -> Result<()> {
        let donors = self.donors(asking);
        self.wait_for_free_ranges(&donors, timeout)?;
        self.donors(asking).into_iter().try_for_each(|owner| self.publish(owner))?;
        self.streams.leaving.some(usize::MAX).into_iter().try_for_each(|owner| self.publish(owner))
    }

    /// As [`collect`](Self::collect) for `len` bytes, while there is room: it waits for nobody, and
    /// spares the streams that will soon want their memory again.
    pub(super) fn collect_idle(&mut self, asking: Owner, len: usize) -> Result<()> {
        let Heap { space, streams, .. } = &mut **self;
        let mut donors = space.ranges.some_donors(FEW_STREAMS, |it| streams.is_public(it));
        donors.retain(|&it| it != asking);
        // A graph or a reservation never gives back and forth, and may draw on its own stream.
        let may_keep_apart = streams.is_public(asking);
        // Where some streams compete, one that was robbed would only grow again beside them.
        let competes =
            |&it: &Owner| self.streams.get(it).is_some_and(|it| it.contention.is_competing());
        let is_small = self.budget.held() + len <= self.budget.capacity() / SMALL_POOL;
        let has_rivals = self.has_plenty() && donors.iter().chain([&asking]).any(competes);
        let keep_own = is_small
            && self.streams.get(asking).is_some_and(|it| it.contention.takes_often())
            || self.has_main_stream(&donors, asking, len);
        // Even then, one that has had its turn leaves its memory to the next on its thread.
        let is_between_turns = |owner| self.space.ranges.outside_slabs(owner) == 0;
        let hands_on = |it: &Record| {
            it.contention.is_on_this_thread()
                && [asking, it.owner].into_iter().all(is_between_turns)
        };
        let is_spared = |it: &Record| {
            let keeps = keep_own || has_rivals && !hands_on(it);
            may_keep_apart && keeps && it.raw.is_some() && it.contention.is_active()
        };
        let spared: Vec<_> =
            donors.extract_if(.., |it| self.streams.get(*it).is_some_and(is_spared)).collect();
        if !donors.is_empty() {
            self.streams.of(asking).contention.note_taking();
        }
        self.wait_for_free_ranges(&donors, Timeout::Brief)?;
        donors.retain(|&it| self.streams.is_public(it));
        for &donor in &donors {
            let contention = &mut self.streams.of(donor).contention;
            if !contention.is_on_this_thread() {
                contention.note_wanted();
            }
            self.publish(donor)?;
        }

        let free = |owner: &Owner| self.space.ranges.totals(*owner).free;
        donors.retain(|it| free(it) > 0);
        let withheld: usize = donors.iter().chain(&spared).map(free).sum();
        let is_contended = self.has_plenty() && withheld > self.budget.held() / CONTENTION;
        for &busy in donors.iter().filter(|_| is_contended) {
            self.streams.of(busy).contention.note_wanted();
        }
        self.streams.of(asking).contention.keeps_apart =
            may_keep_apart && is_contended || !spared.is_empty();
        Ok(())
    }

    fn wait_for_free_ranges(&mut self, owners: &[Owner], timeout: Timeout) -> Result<()> {
        let newest =
            |&owner: &Owner| Some(Stamp { owner, epoch: self.space.ranges.newest(owner)? });
        self.wait_on_host_for_all(self.streams.marks(owners.iter().filter_map(newest)), timeout)
    }
}

impl Heap {
    /// Whether one stream is at work with nearly all of the pool, if `asking` grows by `len`.
    fn has_main_stream(&self, others: &[Owner], asking: Owner, len: usize) -> bool {
        let totals = |owner| self.space.ranges.totals(owner);
        let share = |it: Totals| it.taken + it.free;
        let at_work = others.iter().map(|&it| totals(it)).filter(|it| it.taken > 0);
        let main = at_work.map(share).fold(share(totals(asking)) + len, usize::max);
        let all = (self.budget.held() + len).saturating_sub(totals(Owner::ANYONE).free);
        len <= self.budget.room() && all.saturating_sub(main) <= all / SIDE_SHARE
    }

    /// Whether the pool could hold as much again.
    fn has_plenty(&self) -> bool {
        self.budget.held() <= self.budget.room()
    }

    /// Forgets some of the streams that have left and whose work has passed.
    pub fn collect_leavers(&mut self) -> Result<()> {
        let mut leavers = self.streams.leaving.some(FEW_STREAMS);
        leavers.retain(|&owner| self.streams.get(owner).is_some_and(Record::has_left));
        leavers.into_iter().try_for_each(|owner| self.publish(owner))
    }

    /// Gives `taker` the free ranges of `donor`, and makes its stream wait for them on the GPU.
    /// False if there were none to give.
    pub(super) fn borrow(&mut self, taker: Owner, donor: Owner) -> Result<bool> {
        let record = self.streams.of(taker);
        // A graph or a reservation would keep all that it borrowed.
        let waiter = if record.role == Role::Stream { record.waiter()? } else { None };
        let giving = self.streams.get(donor).filter(|record| !record.is_private);
        let Some(((raw, giving), newest)) = waiter.zip(giving).zip(self.space.ranges.newest(donor))
        else {
            return Ok(false);
        };
        if !giving.timeline.wait_on_gpu(&raw, newest)? {
            return Ok(false);
        }
        self.space.ranges.hand_over(donor, newest, self.streams.of(taker).now());
        Ok(true)
    }

    /// Takes back what reservations have drawn from the rest of the pool and freed since.
    pub(super) fn shrink_reservations(&mut self) {
        let reservations = self.streams.reservations.iter().filter_map(|it| self.streams.get(it));
        for record in reservations.filter(|record| record.is_private) {
            if let Role::Reservation { parent } = record.role
                && let Some(parent) = self.streams.get(parent)
            {
                self.space.hand_over_excess(record.owner, record.allowance, parent.now());
            }
        }
    }

    /// Gives anyone what `owner` has freed and is known to be done with.
    fn publish(&mut self, owner: Owner) -> Result<()> {
        let record = self.streams.of(owner);
        let has_left = record.has_left();
        let passed = if has_left { record.timeline.poll()? } else { record.timeline.passed() };
        self.space.ranges.hand_over(owner, passed, Stamp::ANYONE);
        if has_left && record.timeline.now() <= passed {
            self.streams.remove(owner);
            self.space.remove_owner(owner);
        }
        Ok(())
    }
}
