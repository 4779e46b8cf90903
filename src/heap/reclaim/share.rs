//! Moves free memory from one stream to another, always behind a fence.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::Result;
use crate::heap::state::{Heap, HeapGuard};
use crate::placement::{Epoch, Owner, Stamp, Totals};
use crate::stream::{Record, Role, Timeout};
use crate::tuning::{CONTENTION_SHARE, FEW_STREAMS, SIDE_SHARE, SMALL_POOL_SHARE};

impl HeapGuard<'_> {
    /// Gives anyone what streams other than `asking` have freed, if it passes within `timeout`.
    pub fn collect(&mut self, asking: Owner, timeout: Timeout) -> Result<()> {
        let donors = self.donors(asking);
        self.wait_for_free_ranges(&donors, timeout)?;
        self.donors(asking).into_iter().try_for_each(|owner| self.publish(owner))?;
        self.streams.leaving.some(usize::MAX).into_iter().try_for_each(|owner| self.publish(owner))
    }

    /// As [`collect`](Self::collect) for `len` bytes, while there is room: it waits for nobody, and
    /// spares the streams that will soon want their memory again.
    pub fn collect_idle(&mut self, asking: Owner, len: usize) -> Result<()> {
        let mut donors = self.some_donors(asking, FEW_STREAMS);
        let spared = self.take_out_spared(&mut donors, asking, len);
        if !donors.is_empty() {
            self.streams.of(asking).contention.note_taking();
        }
        self.wait_for_free_ranges(&donors, Timeout::Brief)?;
        donors.retain(|&it| self.streams.is_public(it));
        for &donor in &donors {
            if !self.streams.of(donor).contention.is_on_this_thread() {
                self.note_wanted(donor);
            }
            self.publish(donor)?;
        }

        // What the donors still have is in use by queued work.
        donors.retain(|&it| self.free_bytes(it) > 0);
        let withheld: usize = donors.iter().chain(&spared).map(|&it| self.free_bytes(it)).sum();
        let is_contended =
            self.budget.has_plenty() && withheld > self.budget.held() / CONTENTION_SHARE;
        donors.iter().filter(|_| is_contended).for_each(|&busy| self.note_wanted(busy));
        let (held, available) = (self.budget.held(), self.free_bytes(Owner::ANYONE));
        let is_public = self.streams.is_public(asking);
        let contention = &mut self.streams.of(asking).contention;
        contention.note_miss(held, available);
        contention.keeps_apart = is_public && is_contended || !spared.is_empty();
        Ok(())
    }

    /// The streams other than `asking` that have free memory which others may take.
    pub fn donors(&mut self, asking: Owner) -> Vec<Owner> {
        let mut donors = self.some_donors(asking, usize::MAX);
        donors.sort_unstable();
        donors
    }

    /// Up to `count` of them. The next call goes on to others.
    fn some_donors(&mut self, asking: Owner, count: usize) -> Vec<Owner> {
        let Heap { space, streams, .. } = &mut **self;
        let mut donors = space.ranges.some_donors(count, |it| streams.is_public(it));
        donors.retain(|&it| it != asking);
        donors
    }

    fn wait_for_free_ranges(&mut self, owners: &[Owner], timeout: Timeout) -> Result<()> {
        let newest =
            |&owner: &Owner| Some(Stamp { owner, epoch: self.space.ranges.newest(owner)? });
        self.wait_on_host_for_all(self.streams.marks(owners.iter().filter_map(newest)), timeout)
    }
}

impl Heap {
    fn free_bytes(&self, owner: Owner) -> usize {
        self.space.ranges.on_offer(owner)
    }

    fn note_wanted(&mut self, donor: Owner) {
        let free = self.free_bytes(donor);
        self.streams.of(donor).contention.note_wanted(free);
    }

    /// Removes from `donors` those that should keep their free memory when `asking` misses by `len`
    /// bytes, and returns them.
    fn take_out_spared(
        &mut self,
        donors: &mut Vec<Owner>,
        asking: Owner,
        len: usize,
    ) -> Vec<Owner> {
        // A graph or a reservation never gives back and forth, and may draw on its own stream.
        let Some(asker) = self.streams.get(asking).filter(|it| !it.is_private) else {
            return Vec::new();
        };
        let held = self.budget.held();
        let is_small = held + len <= self.budget.capacity() / SMALL_POOL_SHARE;
        let saves_little =
            is_small && asker.contention.takes_often() || self.has_main_stream(donors, asking, len);
        // Where some streams compete, one that lost its memory would only grow again beside them.
        let competes =
            |&it: &Owner| self.streams.get(it).is_some_and(|it| it.contention.is_competing(held));
        let is_contended = self.budget.has_plenty() && donors.iter().chain([&asking]).any(competes);
        // A stream of this thread cannot allocate just now, so its blocks tell whether it is at work.
        let is_at_work = |it: &Record| match it.contention.is_on_this_thread() {
            true => {
                self.space.ranges.outside_slabs(it.owner) > 0 || it.contention.is_involved(held)
            }
            false => it.contention.is_active(held),
        };
        let is_spared =
            |it: &Record| it.raw.is_some() && (saves_little || is_contended && is_at_work(it));
        let spared: Vec<_> =
            donors.extract_if(.., |it| self.streams.get(*it).is_some_and(is_spared)).collect();
        // One that comes back then keeps its memory even at a moment when it has no block.
        for &owner in spared.iter().filter(|_| is_contended) {
            self.streams.of(owner).contention.note_spared();
        }
        spared
    }

    /// Whether one stream is at work with nearly all of the pool, if `asking` grows by `len`.
    fn has_main_stream(&self, others: &[Owner], asking: Owner, len: usize) -> bool {
        let totals = |owner| self.space.ranges.totals(owner);
        let share = |it: Totals| it.taken + it.free;
        let at_work = others.iter().map(|&it| totals(it)).filter(|it| it.taken > 0);
        let main = at_work.map(share).fold(share(totals(asking)) + len, usize::max);
        let all = (self.budget.held() + len).saturating_sub(totals(Owner::ANYONE).free);
        len <= self.budget.room() && all.saturating_sub(main) <= all / SIDE_SHARE
    }

    /// Forgets some of the streams that have left and whose work has passed.
    pub fn collect_leavers(&mut self) -> Result<()> {
        let mut leavers = self.streams.leaving.some(FEW_STREAMS);
        leavers.retain(|&owner| self.streams.get(owner).is_some_and(Record::has_left));
        leavers.into_iter().try_for_each(|owner| self.publish(owner))
    }

    /// Gives `taker` the free ranges of `donor`, and makes its stream wait for them on the GPU.
    /// False if there were none to give.
    pub fn borrow(&mut self, taker: Owner, donor: Owner) -> Result<bool> {
        let record = self.streams.of(taker);
        // A graph or a reservation would keep all that it borrowed.
        let waiter = if record.role.keeps_free_memory() { None } else { record.waiter()? };
        let giving = self.streams.get(donor).filter(|record| record.is_public());
        let Some(((raw, giving), newest)) = waiter.zip(giving).zip(self.space.ranges.newest(donor))
        else {
            return Ok(false);
        };
        if !giving.timeline.wait_on_gpu(&raw, newest)? {
            return Ok(false);
        }
        self.space.hand_over(donor, newest, self.streams.of(taker).now());
        Ok(true)
    }

    /// Notes that a graph's stream has waited for another of that graph, and so for all that the other
    /// had waited for.
    pub fn note_wait(&mut self, waiter: Owner, awaited: Stamp, earlier: BTreeMap<Owner, Epoch>) {
        let follows = &mut self.streams.of(waiter).follows;
        for (owner, epoch) in earlier.into_iter().chain([(awaited.owner, awaited.epoch)]) {
            let known = follows.entry(owner).or_default();
            *known = epoch.max(*known);
        }
        follows.remove(&waiter);
    }

    /// Gives a graph's stream about `len` bytes of what the streams that it follows had freed.
    pub fn take_from_followed(&mut self, taker: Owner, mut len: usize) {
        let record = self.streams.of(taker);
        for (&owner, &epoch) in &record.follows {
            len = self.space.hand_over_some(Stamp { owner, epoch }, len, record.now());
        }
    }

    /// Gives `taker` about `len` bytes that its driver stream has freed under other tags, which takes
    /// no fence. Says whether there was that much.
    pub fn take_from_other_tags(&mut self, taker: Owner, mut len: usize) -> bool {
        let Heap { space, streams, .. } = self;
        let Some(asker) = streams.get(taker).filter(|it| !it.is_private) else { return false };
        let parent = if let Role::Tagged { parent } = asker.role { Some(parent) } else { None };
        let others = streams.tagged.iter().chain(parent).filter_map(|it| streams.get(it));
        let is_donor = |it: &&Record| {
            let raws = it.raw.as_ref().zip(asker.raw.as_ref());
            it.owner != taker && it.is_public() && raws.is_some_and(|(a, b)| Arc::ptr_eq(a, b))
        };
        for donor in others.filter(is_donor) {
            if len > 0 {
                len = space.share_out(donor.now(), len, asker.now());
            }
        }
        len == 0
    }

    /// Takes back what reservations have drawn from the rest of the pool and freed since.
    pub fn shrink_reservations(&mut self) {
        let reservations = self.streams.reservations.iter().filter_map(|it| self.streams.get(it));
        for record in reservations.filter(|record| record.is_private && !record.is_asleep()) {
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
        if record.is_asleep() && self.space.ranges.totals(owner).free > 0 {
            return Ok(());
        }
        let has_left = record.has_left();
        let passed = if has_left { record.timeline.poll()? } else { record.timeline.passed() };
        self.space.hand_over(owner, passed, Stamp::ANYONE);
        if has_left && record.timeline.now() <= passed {
            self.streams.remove(owner);
            self.space.remove_owner(owner);
        }
        Ok(())
    }
}
