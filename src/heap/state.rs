//! Everything behind the pool's lock.

use std::sync::Arc;

use super::budget::Budget;
use super::deferred::{Deferred, Origin};
use super::import_list::Imports;
use super::overflow_books::OverflowBooks;
use super::settings::Settings;
use super::vectors::{Part, VectorId, Vectors};
use crate::driver::{Address, Chunk, Code, Device, PageTable};
use crate::error::{Error, ErrorKind, Result};
use crate::placement::{AddressSpace, Owner, Policy};
use crate::stream::{RawStream, Streams, Timeout};

pub(crate) struct Heap {
    pub space: AddressSpace,
    pub policy: Policy,
    pub streams: Streams,
    /// The streams that have a loan, the oldest first or nearly so.
    pub(super) checked_out: Vec<Owner>,
    pub deferred: Deferred,
    /// How many blocks other processes have, or may ask for.
    pub(super) exports: usize,
    pub imports: Imports,
    pub vectors: Vectors,
    pub overflow: OverflowBooks,
    pub budget: Budget,
    pub pages: PageTable,
    /// The chunks that are to come back, while the heap is asleep.
    pub asleep: Option<Vec<SavedChunk>>,
    /// How many threads have let the lock go in the middle of a change.
    pub jobs: usize,
    /// The other devices that all memory is open to.
    pub peers: Vec<u32>,
    /// The pool's first stream, for the copies of compaction. A full card may refuse a new one.
    pub own_stream: Arc<RawStream>,
    pub settings: Settings,
    pub device: Arc<Device>,
}

pub(crate) struct SavedChunk {
    pub len: usize,
    /// Everywhere that it was mapped.
    pub places: Vec<Address>,
    pub contents: Contents,
}

pub(crate) enum Contents {
    Discarded,
    OnHost(Vec<u8>),
    /// Already in the new chunk, which is not mapped anywhere.
    OnCard(Arc<Chunk>),
}

pub(crate) fn asleep() -> Error {
    Error::new(ErrorKind::Asleep, "the pool is asleep: wake it first")
}

impl Heap {
    pub fn new(own_stream: &Arc<RawStream>, settings: Settings) -> Result<Self> {
        let device = &own_stream.device;
        let budget = Budget::new(device, settings)?;
        // Compaction can cut a shared chunk later, and a pool that cannot remap has no use for that.
        let keeps_chunks_whole = settings.can_remap() && !settings.may_compact;
        Ok(Self {
            space: AddressSpace::new(settings.granule, budget.capacity() / 4, keeps_chunks_whole),
            policy: Policy::new(settings.max_chunk, settings.can_remap()),
            streams: Streams::default(),
            checked_out: Vec::new(),
            deferred: Deferred::default(),
            exports: 0,
            imports: Imports::default(),
            vectors: Vectors::default(),
            overflow: OverflowBooks::default(),
            budget,
            pages: PageTable::new(device),
            asleep: None,
            jobs: 0,
            peers: Vec::new(),
            own_stream: Arc::clone(own_stream),
            settings,
            device: Arc::clone(device),
        })
    }

    pub fn check_awake(&self) -> Result<()> {
        if self.asleep.is_some() { Err(asleep()) } else { Ok(()) }
    }

    /// Bytes in blocks, slabs and vectors, less what vectors could give back.
    pub fn in_use(&self) -> usize {
        self.space.ranges.taken().0 + self.overflow.taken() - self.vectors.spare()
    }

    /// Whether a block has host memory in it.
    fn is_overflowed(&self, origin: Origin) -> bool {
        match origin {
            Origin::Vector(id) => self.vectors.get(id).parts.iter().any(Part::is_overflow),
            origin => matches!(origin, Origin::Overflowed(_)),
        }
    }

    /// The vectors that may have given up overflow, and that no thread is busy with.
    pub(super) fn overflow_givers(&self) -> impl Iterator<Item = VectorId> {
        let donors = self.vectors.dropped().chain(self.vectors.with_spare());
        donors.filter(|(_, vector)| vector.has_spare_overflow()).map(|(id, _)| id)
    }

    /// Whether some overflow has been given up, and waits to be released.
    pub fn has_freed_overflow(&self) -> bool {
        let overflow = self.device.overflow();
        overflow > 0
            && (overflow > self.overflow.taken()
                || self.overflow_givers().next().is_some()
                || self.deferred.origins().any(|it| self.is_overflowed(it)))
    }

    /// Blocks until all work that could touch the heap has passed. False if some cannot be waited
    /// for. The guests of deferred frees count, as they may be streams of other pools.
    fn wait_for_all_work(&self) -> Result<bool> {
        let mut ends =
            self.streams.iter().map(|it| it.timeline.mark()).chain(self.deferred.marks());
        ends.try_fold(true, |all, mark| Ok(mark.wait_on_host(Timeout::Never)? && all))
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.imports.finish(&self.device);
        let is_dead = |error: Error| error.code().is_some_and(Code::is_fatal);
        let outcome = self.wait_for_all_work().or_else(|_| self.wait_for_all_work());
        if !outcome.unwrap_or_else(is_dead) {
            // Queued work may still reach this memory, and a leak is better than a fault.
            self.pages.leak();
        }
    }
}
