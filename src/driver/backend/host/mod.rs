//! The backend that needs no GPU. It refuses whatever the driver refuses.

mod card;
mod file;
mod space;
mod work;

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard};

pub use self::card::HostCard;
use self::space::{Bank, Devices, GRANULE, Space};
use self::work::Work;
pub(crate) use self::work::{GateId, Task};
use super::{
    Address, Backend, ChunkHandle, Code, EventHandle, MemoryInfo, MemoryKind, Outcome, Pattern,
    Purpose, StreamHandle, StreamId, Stretch, Transfer, host_memory_info,
};
use crate::sync::Unpoisoned;

/// Some imitation cards that share one address space.
pub(crate) struct Machine {
    pub space: Space,
    pub work: Work,
    /// Each card's size, by ordinal.
    pub cards: Vec<usize>,
    /// The most addresses that may be reserved at once.
    pub address_space: usize,
    /// What a request for a chunk of overflow gets: the room for such chunks, or a refusal.
    pub overflow: Outcome<usize>,
    /// No other machine's cards have the IDs that this makes.
    identity: RandomState,
}

impl Machine {
    pub fn new(card: usize) -> Self {
        let (space, work, identity) = Default::default();
        let (address_space, overflow) = (usize::MAX, Ok(usize::MAX));
        Self { space, work, cards: vec![card], address_space, overflow, identity }
    }
}

#[derive(Clone)]
pub(crate) struct Host {
    pub machine: Arc<Mutex<Machine>>,
    pub ordinal: u32,
    pub kind: MemoryKind,
}

impl Host {
    pub fn lock(&self) -> MutexGuard<'_, Machine> {
        self.machine.lock().unpoisoned()
    }

    /// Runs `call` on a stream of this device.
    pub fn on<T>(
        &self,
        stream: StreamHandle,
        call: impl FnOnce(&mut Work, StreamId, &Space) -> Outcome<T>,
    ) -> Outcome<T> {
        let Machine { space, work, .. } = &mut *self.lock();
        let id = work.stream_id(stream, self.ordinal)?;
        call(work, id, space)
    }

    fn submit(&self, stream: StreamHandle, task: Task) -> Outcome {
        self.on(stream, |work, id, space| work.submit(id, task, space))
    }

    /// Where this backend's memory comes from, and how much there is in all.
    fn bank(&self, machine: &Machine) -> (Bank, usize) {
        match self.kind {
            MemoryKind::Pinned => (Bank::Host, host_memory_info().total),
            _ => (Bank::Card(self.ordinal), machine.cards[self.ordinal as usize]),
        }
    }
}

impl Backend for Host {
    fn machine(&self) -> usize {
        Arc::as_ptr(&self.machine).addr()
    }

    fn ordinal(&self) -> u32 {
        self.ordinal
    }

    fn card_id(&self) -> Outcome<u128> {
        let half = |which: u8| self.lock().identity.hash_one((self.ordinal, which));
        Ok(u128::from(half(0)) << 64 | u128::from(half(1)))
    }

    fn granule(&self) -> usize {
        GRANULE
    }

    fn can_export(&self) -> bool {
        self.kind == MemoryKind::Device
    }

    fn memory_info(&self) -> Outcome<MemoryInfo> {
        let machine = self.lock();
        let (bank, total) = self.bank(&machine);
        Ok(MemoryInfo { free: total.saturating_sub(machine.space.used(bank)), total })
    }

    fn can_be_reached_by(&self, peer: u32) -> Outcome<bool> {
        if (peer as usize) < self.lock().cards.len() { Ok(true) } else { Err(Code::INVALID_DEVICE) }
    }

    fn reserve(&self, len: usize, align: usize) -> Outcome<Address> {
        let mut machine = self.lock();
        if len > machine.address_space.saturating_sub(machine.space.reserved()) {
            return Err(Code::OUT_OF_MEMORY);
        }
        machine.space.reserve(len, align)
    }

    unsafe fn unreserve(&self, address: Address, len: usize) -> Outcome {
        self.lock().space.unreserve(address, len)
    }

    fn create(&self, len: usize, purpose: Purpose) -> Outcome<ChunkHandle> {
        let mut machine = self.lock();
        machine.work.check()?;
        let (bank, total) = match purpose {
            Purpose::General | Purpose::Dedicated => self.bank(&machine),
            Purpose::Overflow => (Bank::Host, machine.overflow?),
        };
        machine.space.create(len, bank, total)
    }

    unsafe fn release(&self, chunk: ChunkHandle) -> Outcome {
        self.lock().space.release(chunk)
    }

    unsafe fn export(&self, chunk: ChunkHandle) -> Outcome<(OwnedFd, u64)> {
        self.lock().space.export(chunk).map(|(file, stretch)| (file, stretch.offset))
    }

    fn import(&self, file: BorrowedFd<'_>, stretch: Stretch) -> Outcome<ChunkHandle> {
        self.lock().space.import(file, stretch)
    }

    unsafe fn map(&self, address: Address, len: usize, chunk: ChunkHandle) -> Outcome {
        self.lock().space.map(address, len, chunk)
    }

    unsafe fn set_access(&self, address: Address, len: usize, peers: &[u32]) -> Outcome {
        let devices = peers.iter().fold(1 << self.ordinal, |set: Devices, peer| set | 1 << peer);
        self.lock().space.set_access(address, len, devices)
    }

    unsafe fn unmap(&self, address: Address, len: usize) -> Outcome {
        self.lock().space.unmap(address, len)
    }

    fn allocate_managed(&self, len: usize) -> Outcome<Address> {
        let mut machine = self.lock();
        let (bank, total) = self.bank(&machine);
        let space = &mut machine.space;
        let chunk = space.create(len, bank, total)?;
        let mapped = space.reserve(len, 0).and_then(|at| {
            space.map(at, len, chunk).or_else(|code| space.unreserve(at, len).and(Err(code)))?;
            space.set_access(at, len, Devices::MAX).map(|()| at)
        });
        space.release(chunk).and(mapped)
    }

    unsafe fn free_managed(&self, address: Address) -> Outcome {
        let space = &mut self.lock().space;
        let len = space.mapping_len(address)?;
        space.unmap(address, len)?;
        space.unreserve(address, len)
    }

    unsafe fn pin(&self, _: Address, _: usize) -> Outcome {
        self.lock().work.check()
    }

    unsafe fn unpin(&self, _: Address) -> Outcome {
        Ok(())
    }

    fn create_stream(&self) -> Outcome<StreamHandle> {
        Ok(self.lock().work.create_stream(self.ordinal))
    }

    unsafe fn destroy_stream(&self, stream: StreamHandle) -> Outcome {
        self.lock().work.destroy_stream(stream)
    }

    unsafe fn stream_id(&self, stream: StreamHandle) -> Outcome<StreamId> {
        self.on(stream, |work, id, _| work.forbid_in_capture(id).map(|()| id))
    }

    unsafe fn has_id(&self, stream: StreamHandle, id: StreamId) -> Outcome<bool> {
        // SAFETY: passed on to the caller.
        match unsafe { self.stream_id(stream) } {
            Err(Code::INVALID_CONTEXT) => Ok(false),
            outcome => outcome.map(|actual| actual == id),
        }
    }

    unsafe fn is_capturing(&self, stream: StreamHandle) -> Outcome<bool> {
        self.on(stream, |work, id, _| work.is_capturing(id))
    }

    unsafe fn capture_id(&self, stream: StreamHandle) -> Outcome<u64> {
        self.on(stream, |work, id, _| Ok(if work.is_capturing(id)? { id.0 } else { 0 }))
    }

    unsafe fn synchronize_stream(&self, stream: StreamHandle) -> Outcome {
        self.on(stream, Work::synchronize_stream)
    }

    fn synchronize(&self) -> Outcome {
        let Machine { space, work, .. } = &mut *self.lock();
        work.synchronize(self.ordinal, space)
    }

    fn create_event(&self) -> Outcome<EventHandle> {
        Ok(self.lock().work.create_event())
    }

    unsafe fn destroy_event(&self, event: EventHandle) -> Outcome {
        self.lock().work.destroy_event(event)
    }

    unsafe fn record(&self, event: EventHandle, stream: StreamHandle) -> Outcome {
        self.on(stream, |work, id, _| work.record(event, id))
    }

    unsafe fn has_passed(&self, event: EventHandle) -> Outcome<bool> {
        let Machine { space, work, .. } = &mut *self.lock();
        work.run(space);
        Ok(work.point(event)?.is_none_or(|point| work.has_reached(point)))
    }

    unsafe fn synchronize_event(&self, event: EventHandle) -> Outcome {
        let Machine { space, work, .. } = &mut *self.lock();
        if let Some(point) = work.point(event)? {
            work.force(point, space);
        }
        work.check()
    }

    unsafe fn wait_event(&self, stream: StreamHandle, event: EventHandle) -> Outcome {
        self.on(stream, |work, id, space| match work.point(event)? {
            Some(point) => work.submit(id, Task::Wait(point), space),
            None => Ok(()),
        })
    }

    unsafe fn upload(&self, to: Address, from: &[u8], stream: StreamHandle) -> Outcome {
        self.submit(stream, Task::Write { to, bytes: from.to_vec() })
    }

    unsafe fn download(&self, to: &mut [u8], from: Address, stream: StreamHandle) -> Outcome {
        self.on(stream, |work, id, space| {
            work.synchronize_stream(id, space)?;
            let from = space.reach(from, to.len(), self.ordinal)?;
            // SAFETY: `reach` found the range mapped, and the machine's lock keeps it so.
            unsafe { to.as_mut_ptr().copy_from(from, to.len()) };
            Ok(())
        })
    }

    unsafe fn transfer(&self, transfer: Transfer, stream: StreamHandle) -> Outcome {
        self.submit(stream, Task::Transfer(transfer))
    }

    unsafe fn copy(&self, to: Address, from: Address, len: usize, stream: StreamHandle) -> Outcome {
        self.submit(stream, Task::Copy { to, from, len })
    }

    unsafe fn fill(&self, to: Address, len: usize, with: Pattern, stream: StreamHandle) -> Outcome {
        self.lock().space.check_fill(to, len)?;
        self.submit(stream, Task::Fill { to, len, with })
    }

    unsafe fn prefetch(&self, at: Address, len: usize, _: bool, on: StreamHandle) -> Outcome {
        self.on(on, |_, _, space| space.reach(at, len, self.ordinal).map(drop))
    }
}
