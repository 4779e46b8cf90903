//! Everything behind the pool's lock: the heap, an account for each lane, and deferred frees.

use std::collections::VecDeque;
use std::sync::Arc;

use super::lane::{Lane, LanePointer};
use crate::classes::{Cache, Drain, Slot};
use crate::error::Result;
use crate::heap::{GrowableId, Heap, Ticket, WindowId};
use crate::placement::{Owner, RangeId};
use crate::streams::{Mark, RawStream};

/// Where a block's memory came from. It is flat, so that it fits two registers.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    /// It has none.
    Empty,
    Small(Slot),
    Range(RangeId),
    Window(WindowId),
    Dedicated(RangeId),
    Growable(GrowableId),
}

impl From<Ticket> for Origin {
    #[inline]
    fn from(ticket: Ticket) -> Self {
        match ticket {
            Ticket::Range(range) => Self::Range(range),
            Ticket::Window(window) => Self::Window(window),
            Ticket::Dedicated(range) => Self::Dedicated(range),
        }
    }
}

impl Origin {
    /// What frees a large block.
    #[inline]
    pub fn ticket(self) -> Option<Ticket> {
        match self {
            Self::Range(range) => Some(Ticket::Range(range)),
            Self::Window(window) => Some(Ticket::Window(window)),
            Self::Dedicated(range) => Some(Ticket::Dedicated(range)),
            Self::Empty | Self::Small(_) | Self::Growable(_) => None,
        }
    }
}

pub(super) struct Account {
    /// Blocks in use that are not small, and the bytes asked for in them.
    pub blocks: usize,
    pub live: usize,
    /// What is left of a reservation.
    pub allowance: usize,
    /// This lane's entries in `State::deferred`, and how many of those are small.
    deferred: usize,
    deferred_small: usize,
    /// `None` once the lane is being destroyed.
    lane: Option<LanePointer>,
    is_closed: bool,
    raw: Arc<RawStream>,
    pub cache: Box<Cache<Ticket>>,
}

/// A freed block that other streams may still be using.
pub(super) struct Deferred {
    pub owner: Owner,
    pub origin: Origin,
    pub bytes: usize,
    pub marks: Vec<Mark>,
}

pub(crate) struct State {
    pub heap: Heap,
    /// By [`Owner::index`].
    accounts: Vec<Option<(Owner, Account)>>,
    deferred: VecDeque<Deferred>,
}

impl State {
    pub(super) fn new(heap: Heap) -> Self {
        Self { heap, accounts: Vec::new(), deferred: VecDeque::new() }
    }

    #[inline]
    pub(super) fn account(&mut self, owner: Owner) -> &mut Account {
        let entry = self.accounts[owner.index()].as_mut();
        &mut entry.expect("an account outlives its lane and its deferred frees").1
    }

    pub(super) fn accounts(&self) -> impl Iterator<Item = &Account> {
        self.accounts.iter().flatten().map(|(_, account)| account)
    }

    pub(super) fn lanes(&self) -> impl Iterator<Item = LanePointer> {
        self.accounts().filter_map(|account| account.lane)
    }

    /// Whether a stream that the pool may still touch is in a capture.
    pub(super) fn is_any_capturing(&self) -> Result<bool> {
        let mut open = self.accounts().filter(|account| account.lane.is_some());
        open.try_fold(false, |any, account| Ok(any || account.raw.is_capturing()?))
    }

    pub(super) fn open_account(&mut self, lane: &Lane, pointer: LanePointer) {
        let index = lane.owner.index();
        self.accounts.resize_with(self.accounts.len().max(index + 1), || None);
        let account = Account {
            blocks: 0,
            live: 0,
            allowance: 0,
            deferred: 0,
            deferred_small: 0,
            lane: Some(pointer),
            is_closed: false,
            raw: Arc::clone(&lane.raw),
            cache: Box::new(Cache::new(Arc::clone(&lane.lists))),
        };
        self.accounts[index] = Some((lane.owner, account));
    }

    /// The lane has no handle left, so it keeps no cache and no claim on free memory.
    pub(super) fn close_lane(&mut self, owner: Owner) {
        self.drain_one(owner, Drain::All);
        self.heap.make_public(owner);
    }

    /// Takes a closed lane out of its account if it has no block in use, and says whether it did.
    #[cold]
    pub(super) fn dismiss_lane(&mut self, owner: Owner) -> bool {
        let account = self.account(owner);
        let is_unused = account.blocks == 0 && account.cache.blocks_out() == account.deferred_small;
        is_unused && account.lane.take().is_some()
    }

    /// The lane is gone. Its account follows once its deferred frees are done.
    pub(super) fn close_account(&mut self, owner: Owner) {
        let account = self.account(owner);
        account.is_closed = true;
        if account.deferred == 0 {
            self.accounts[owner.index()] = None;
            self.heap.remove_tenant(owner);
        }
    }

    /// Empties lists of small blocks, and frees the slabs that this leaves unused.
    pub(super) fn drain(&mut self, level: Drain) {
        for index in 0..self.accounts.len() {
            if let Some((owner, _)) = self.accounts[index] {
                self.drain_one(owner, level);
            }
        }
    }

    fn drain_one(&mut self, owner: Owner, level: Drain) {
        if let Some((_, account)) = &mut self.accounts[owner.index()] {
            // The epoch is read for each slab, after its last block came off the list.
            account.cache.drain(level, |slab| self.heap.free(slab, self.heap.now(owner)));
        }
    }

    /// Frees memory in the order of its owner's stream.
    pub(super) fn free(&mut self, owner: Owner, origin: Origin) {
        let ticket = match origin {
            Origin::Small(slot) => self.account(owner).cache.restock(slot),
            Origin::Growable(id) => return self.heap.shrink(id, None),
            _ => origin.ticket(),
        };
        if let Some(ticket) = ticket {
            self.heap.free(ticket, self.heap.now(owner));
        }
    }

    /// Frees memory once its marks have passed.
    pub(super) fn defer(&mut self, entry: Deferred) {
        let account = self.account(entry.owner);
        account.deferred += 1;
        account.deferred_small += usize::from(matches!(entry.origin, Origin::Small(_)));
        self.deferred.push_back(entry);
    }

    /// Bytes in deferred frees that are not small.
    pub(super) fn deferred_bytes(&self) -> usize {
        let large = self.deferred.iter().filter(|entry| !matches!(entry.origin, Origin::Small(_)));
        large.map(|entry| entry.bytes).sum()
    }

    /// Carries out the oldest deferred frees, up to the first that would have to wait.
    pub(super) fn finish_oldest(&mut self) -> Result<()> {
        let has_passed =
            |mark: &Mark| Ok(mark.is_known_passed() || mark.epoch <= mark.timeline.poll()?);
        while let Some(entry) = self.deferred.front()
            && all(&entry.marks, has_passed)?
            && let Some(entry) = self.deferred.pop_front()
        {
            self.finish(entry, true);
        }
        Ok(())
    }

    /// Carries out the deferred frees whose marks have passed, first waiting for them if told to.
    pub(super) fn finish_passed(&mut self, wait: bool) -> Result<()> {
        self.finish_if(true, |entry, _| all(&entry.marks, |mark| mark.reach(wait)))
    }

    /// Carries out deferred frees now, by making each block's own stream wait for its guests.
    pub(super) fn finish_on_gpu(&mut self) -> Result<()> {
        self.finish_if(false, |entry, account| {
            // SAFETY: `self` is borrowed from the lock, and the lane is in its account.
            let Some(lane) = account.lane.map(|pointer| unsafe { pointer.get() }) else {
                return Ok(false);
            };
            let may_capture = lane.timeline.is_frozen() || lane.raw.has_capturer();
            if lane.is_cpu() || may_capture || lane.raw.is_capturing()? {
                return Ok(false);
            }
            all(&entry.marks, |mark| mark.timeline.hold_back(&lane.raw, mark.epoch))
        })
    }

    fn finish_if(
        &mut self,
        is_idle: bool,
        is_ready: impl Fn(&Deferred, &Account) -> Result<bool>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for entry in std::mem::take(&mut self.deferred) {
            match outcome.clone().and_then(|()| is_ready(&entry, self.account(entry.owner))) {
                Ok(true) => self.finish(entry, is_idle),
                unready => {
                    outcome = unready.map(drop);
                    self.deferred.push_back(entry);
                }
            }
        }
        outcome
    }

    fn finish(&mut self, Deferred { owner, origin, .. }: Deferred, is_idle: bool) {
        match origin.ticket() {
            Some(ticket) if is_idle => self.heap.free_idle(ticket, self.heap.now(owner)),
            _ => self.free(owner, origin),
        }
        let account = self.account(owner);
        account.deferred -= 1;
        account.deferred_small -= usize::from(matches!(origin, Origin::Small(_)));
        if account.is_closed {
            self.close_account(owner);
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Guests may be streams of other pools, which the heap knows nothing of.
        for mark in self.deferred.drain(..).flat_map(|entry| entry.marks) {
            self.heap.outlast(mark);
        }
    }
}

fn all(marks: &[Mark], holds: impl Fn(&Mark) -> Result<bool>) -> Result<bool> {
    marks.iter().try_fold(true, |so_far, mark| Ok(so_far && holds(mark)?))
}
