//! The one record that the heap keeps for each stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use vmpool_lock::Locked;

use super::contention::Contention;
use super::raw::RawStream;
use super::round_robin::RoundRobin;
use super::tag::TagState;
use super::timeline::{Mark, Timeline};
use crate::error::Result;
use crate::placement::{Epoch, LocalHeap, Owner, RangeId, Stamp, Traffic};
use crate::small::{Cache, Lists};

/// What a record is for. The last three queue on the stream of another record, their parent. A
/// graph's and a reservation's keep their memory to themselves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Stream,
    /// Its blocks are ready for the CPU at once, so every stream that uses one is recorded.
    Cpu,
    /// It allocates under a tag, and differs from its parent in nothing else.
    Tagged {
        parent: Owner,
    },
    Graph,
    Reservation {
        parent: Owner,
    },
}

impl Role {
    pub fn keeps_free_memory(self) -> bool {
        matches!(self, Self::Graph | Self::Reservation { .. })
    }
}

pub(crate) struct Record {
    pub owner: Owner,
    pub role: Role,
    pub tag: Option<Arc<TagState>>,
    pub timeline: Arc<Timeline>,
    /// `None` once no handle and no block is left, since the caller may then destroy the stream.
    pub raw: Option<Arc<RawStream>>,
    /// Its free ranges stay its own even once they are safe for others.
    pub is_private: bool,
    /// Blocks in use that are not small, and the bytes asked for in them.
    blocks: usize,
    pub live: usize,
    /// Its local heap, while that is checked out.
    pub local: Arc<Locked<Option<LocalHeap>>>,
    pub contention: Contention,
    /// For a graph's stream in a scope: the others of that graph that it has waited for, and up to
    /// which epoch. It may take what they had freed by then.
    pub follows: BTreeMap<Owner, Epoch>,
    /// What is left of a reservation.
    pub allowance: usize,
    /// Its frees that wait for other streams, and how many of those are small.
    pub deferred: usize,
    pub deferred_small: usize,
    /// [`Streams::slab_bytes_made`], when its unused lists of small blocks were last drained.
    pub swept_at: usize,
    /// Changed only by [`Streams::edit_cache`].
    cache: Box<Cache<RangeId>>,
}

impl Record {
    /// The stamp for memory that it frees now.
    #[inline]
    pub fn now(&self) -> Stamp {
        Stamp { owner: self.owner, epoch: self.timeline.now() }
    }

    pub fn cache(&self) -> &Cache<RangeId> {
        &self.cache
    }

    /// Gives `bytes` back to its allowance, if it is a reservation's.
    pub fn credit(&mut self, bytes: usize) {
        if matches!(self.role, Role::Reservation { .. }) {
            self.allowance += bytes;
        }
    }

    /// Whether its tag sleeps.
    pub fn is_asleep(&self) -> bool {
        self.tag.as_ref().is_some_and(|tag| tag.is_asleep())
    }

    /// Whether others may have its free memory.
    pub fn is_public(&self) -> bool {
        !self.is_private && !self.is_asleep()
    }

    /// Whether it will take and free nothing more.
    pub fn has_left(&self) -> bool {
        self.raw.is_none() && self.deferred == 0 && self.timeline.is_detached()
    }

    /// Its stream, if the pool may make that wait on the GPU: it is in no capture, nor about to be.
    pub fn waiter(&self) -> Result<Option<Arc<RawStream>>> {
        let Some(raw) = self.raw.as_ref().filter(|_| self.role != Role::Cpu) else {
            return Ok(None);
        };
        let may_capture = self.timeline.is_frozen() || raw.has_capturer() || raw.is_capturing()?;
        Ok((!may_capture).then(|| Arc::clone(raw)))
    }
}

#[cfg(test)]
thread_local! {
    /// How often this thread has looked at a record.
    static VISITS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[inline]
fn count_visit() {
    #[cfg(test)]
    VISITS.set(VISITS.get() + 1);
}

#[derive(Default)]
pub(crate) struct Streams {
    /// By [`Owner::index`].
    records: Vec<Option<Record>>,
    /// New timelines count on from the last epoch of any that is gone. So a stamp stays passed even
    /// when its owner's number has gone to another stream.
    last_epoch: Epoch,
    /// The bytes asked for in all blocks that are not small.
    live: usize,
    /// The bytes of all slabs ever made. It is the clock by which lists of small blocks fall idle.
    pub slab_bytes_made: usize,
    /// Those with an open list of small blocks.
    pub with_lists: RoundRobin,
    /// Those whose slabs may have stock at an end.
    pub untrimmed: RoundRobin,
    /// Those with no handle and no block left.
    pub leaving: RoundRobin,
    pub reservations: RoundRobin,
    /// Those that have their local heap, the oldest first or nearly so.
    pub checked_out: Vec<Owner>,
    /// Those with a tag.
    pub tagged: RoundRobin,
    /// A tag that sleeps may have free chunks, which need not come back.
    pub has_sleeping_frees: bool,
}

impl Streams {
    pub fn add(
        &mut self,
        (owner, role): (Owner, Role),
        tag: Option<Arc<TagState>>,
        raw: &Arc<RawStream>,
        lists: &Arc<Lists>,
    ) {
        if tag.is_some() {
            self.tagged.add(owner);
        }
        let stream = (role != Role::Cpu).then(|| Arc::clone(raw));
        let record = Record {
            owner,
            role,
            tag,
            timeline: Arc::new(Timeline::new(&raw.device, stream, self.last_epoch)),
            raw: Some(Arc::clone(raw)),
            is_private: role.keeps_free_memory(),
            blocks: 0,
            live: 0,
            local: Arc::new(Locked::new(None)),
            contention: Contention::default(),
            follows: BTreeMap::new(),
            allowance: 0,
            deferred: 0,
            deferred_small: 0,
            swept_at: 0,
            cache: Box::new(Cache::new(Arc::clone(lists))),
        };
        self.records.resize_with(self.records.len().max(owner.index() + 1), || None);
        self.records[owner.index()] = Some(record);
        if matches!(role, Role::Reservation { .. }) {
            self.reservations.add(owner);
        }
    }

    /// Lets go of a stream if no block is in use, and says whether it did. No list is open.
    #[cold]
    pub fn let_go_if_unused(&mut self, owner: Owner) -> bool {
        let record = self.of(owner);
        let is_unused = record.blocks == 0 && record.cache.blocks_out() == record.deferred_small;
        let lets_go = is_unused && record.raw.take().is_some();
        if lets_go {
            self.leaving.add(owner);
        }
        lets_go
    }

    /// Forgets a stream. All of its work must have passed.
    pub fn remove(&mut self, owner: Owner) {
        let last = self.records[owner.index()].take().map_or(0, |record| record.timeline.now());
        self.last_epoch = self.last_epoch.max(last);
        let Self { with_lists, untrimmed, leaving, reservations, tagged, .. } = self;
        for set in [with_lists, untrimmed, leaving, reservations, tagged] {
            set.remove(owner);
        }
    }

    pub fn get(&self, owner: Owner) -> Option<&Record> {
        count_visit();
        self.records.get(owner.index())?.as_ref()
    }

    /// The record of a stream that has a handle, a block or a deferred free.
    pub fn of(&mut self, owner: Owner) -> &mut Record {
        count_visit();
        self.records[owner.index()].as_mut().expect("a record outlives its stream's blocks")
    }

    /// Changes a stream's cache of small blocks, and keeps `with_lists` and `untrimmed` up to date.
    pub fn edit_cache<R>(
        &mut self,
        owner: Owner,
        change: impl FnOnce(&mut Cache<RangeId>) -> R,
    ) -> R {
        let cache = &mut self.of(owner).cache;
        let needs = |cache: &Cache<_>| [cache.has_open_list(), cache.is_untrimmed()];
        let (before, outcome, after) = (needs(cache), change(cache), needs(cache));
        let sets = [&mut self.with_lists, &mut self.untrimmed];
        for (index, set) in sets.into_iter().enumerate() {
            match (before[index], after[index]) {
                (false, true) => set.add(owner),
                (true, false) => set.remove(owner),
                _ => {}
            }
        }
        outcome
    }

    /// Notes blocks that are not small.
    pub fn count(&mut self, owner: Owner, Traffic { made, freed, bytes }: Traffic) {
        self.live = self.live.wrapping_add_signed(bytes);
        let record = self.of(owner);
        record.blocks = record.blocks + made - freed;
        record.live = record.live.wrapping_add_signed(bytes);
        if made > 0 {
            record.contention.note_blocks(record.timeline.device.held());
        }
    }

    pub fn live(&self) -> usize {
        self.live
    }

    pub fn iter(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().inspect(|_| count_visit()).flatten()
    }

    /// Whether a stream that the pool may still touch is in a capture.
    pub fn is_any_capturing(&self) -> Result<bool> {
        let mut streams = self.iter().filter_map(|record| record.raw.as_ref());
        streams.try_fold(false, |any, raw| Ok(any || raw.is_capturing()?))
    }

    pub fn is_public(&self, owner: Owner) -> bool {
        self.get(owner).is_some_and(Record::is_public)
    }

    /// Without asking the driver.
    pub fn has_passed(&self, stamp: Stamp) -> bool {
        self.get(stamp.owner).is_none_or(|record| stamp.epoch <= record.timeline.passed())
    }

    pub fn marks(&self, stamps: impl Iterator<Item = Stamp>) -> Vec<Mark> {
        stamps.filter_map(|stamp| self.mark(stamp)).collect()
    }

    /// The point that `stamp` names, unless it is known to have passed.
    pub fn mark(&self, stamp: Stamp) -> Option<Mark> {
        let record = self.get(stamp.owner).filter(|_| !self.has_passed(stamp))?;
        Some(Mark { timeline: Arc::clone(&record.timeline), epoch: stamp.epoch })
    }
}

#[cfg(test)]
mod tests {
    use super::VISITS;
    use crate::Pool;
    use crate::bytes::{GIB, MIB};
    use crate::testing::HostCard;

    /// The looks at records that `step` takes beside `idle` streams, which each keep a small block.
    fn visits(idle: usize, step: impl Fn(&Pool)) -> usize {
        let pool =
            Pool::builder().host(HostCard::new(GIB)).limit(32 * MIB).overflow(GIB).build().unwrap();
        let streams: Vec<_> = (0..idle).map(|_| pool.create_stream().unwrap()).collect();
        let _kept: Vec<_> = streams.iter().map(|it| it.alloc::<u8>(512).unwrap()).collect();
        pool.trim().unwrap();
        let before = VISITS.get();
        step(&pool);
        VISITS.get() - before
    }

    #[test]
    fn shortages_overflow_and_trims_take_no_look_at_idle_streams() {
        let step = |pool: &Pool| {
            let _overflowed = pool.create_stream().unwrap().alloc::<u8>(40 * MIB).unwrap();
            assert!(pool.shared().device.overflow() > 0);
            pool.trim().unwrap();
        };
        let [few, many] = [100, 2000].map(|idle| visits(idle, step));
        assert!(many < 2 * few, "{many} looks, against {few}");
    }
}
