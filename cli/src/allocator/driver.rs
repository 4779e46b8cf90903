//! `cuMemAlloc` and `cuMemAllocAsync`, with the settings that serve each best.

use std::collections::BTreeSet;
use std::ptr;

use vmpool_cli::error::{Error, Result};
use vmpool_sys::{self as sys, CUevent, CUmemoryPool, CUstream};

use super::interface::{Allocator, Usage};
use crate::card::{Allocation, Card, cu};

/// Takes all of the card but `limit` bytes. The driver's allocators have no limit of their own,
/// and its pool defragments only when the card is full.
fn ballast(card: Card, limit: Option<u64>) -> Result<Option<Allocation>> {
    let free = card.free()?;
    limit.filter(|&limit| limit < free).map(|limit| card.allocate(free - limit)).transpose()
}

/// One driver allocation for each block. What it holds is the fall in the card's free memory,
/// so its peak is the most that [`Allocator::usage`] has seen.
pub struct MemAlloc {
    card: Card,
    free_at_start: u64,
    usage: Usage,
    _ballast: Option<Allocation>,
}

impl MemAlloc {
    pub fn new(card: Card, limit: Option<u64>) -> Result<Self> {
        let _ballast = ballast(card, limit)?;
        Ok(Self { card, free_at_start: card.free()?, usage: Usage::default(), _ballast })
    }
}

impl Allocator for MemAlloc {
    type Block = Allocation;

    fn alloc(&mut self, bytes: u64, _: u16) -> Result<Allocation> {
        self.usage.driver_calls += 1;
        self.card.allocate(bytes)
    }

    fn free(&mut self, _: Allocation) {
        self.usage.driver_calls += 1;
    }

    fn synchronize(&mut self) -> Result<()> {
        self.card.synchronize()
    }

    fn usage(&mut self) -> Result<Usage> {
        self.usage.held = self.free_at_start.saturating_sub(self.card.free()?);
        self.usage.peak_held = self.usage.peak_held.max(self.usage.held);
        Ok(self.usage)
    }
}

/// The device's default pool, told never to release memory unasked. A failed allocation is tried
/// again after a synchronisation and a trim.
pub struct MemAllocAsync {
    card: Card,
    pool: CUmemoryPool,
    streams: Vec<CUstream>,
    /// Recorded on each other stream that has used a block, for the block's own stream to wait for.
    event: CUevent,
    driver_calls: u64,
    _ballast: Option<Allocation>,
}

pub struct AsyncBlock {
    address: u64,
    stream: CUstream,
    recorded_streams: BTreeSet<CUstream>,
}

impl MemAllocAsync {
    pub fn new(card: Card, limit: Option<u64>, streams: usize) -> Result<Self> {
        let (driver, mut pool) = (card.driver, ptr::null_mut());
        // SAFETY: the pointer is to a `CUmemoryPool`.
        unsafe { cu!(driver, cuDeviceGetDefaultMemPool(&mut pool, card.device)) }?;
        for (attribute, mut value) in [
            (sys::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX),
            (sys::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0),
        ] {
            // SAFETY: both attributes are a `u64`.
            unsafe {
                cu!(driver, cuMemPoolSetAttribute(pool, attribute, (&raw mut value).cast()))
            }?;
        }
        let mut event = ptr::null_mut();
        // SAFETY: the pointer is to a `CUevent`.
        unsafe { cu!(driver, cuEventCreate(&mut event, sys::CU_EVENT_DISABLE_TIMING)) }?;
        let mut this =
            Self { card, pool, streams: Vec::new(), event, driver_calls: 0, _ballast: None };
        for _ in 0..streams {
            let mut stream = ptr::null_mut();
            // SAFETY: the pointer is to a `CUstream`.
            unsafe { cu!(driver, cuStreamCreate(&mut stream, sys::CU_STREAM_NON_BLOCKING)) }?;
            this.streams.push(stream);
        }
        this._ballast = ballast(card, limit)?;
        Ok(this)
    }

    fn attempt(&mut self, bytes: u64, stream: CUstream) -> Result<AsyncBlock> {
        let (mut address, bytes) = (0, bytes.max(1) as usize);
        self.driver_calls += 1;
        // SAFETY: the pointer is to a `CUdeviceptr`, and the stream lives as long as `self`.
        unsafe { cu!(self.card.driver, cuMemAllocAsync(&mut address, bytes, stream)) }?;
        Ok(AsyncBlock { address, stream, recorded_streams: BTreeSet::new() })
    }

    fn attribute(&self, attribute: u32) -> Result<u64> {
        let mut value = 0u64;
        let pointer = (&raw mut value).cast();
        // SAFETY: the pool's statistics are each a `u64`.
        unsafe { cu!(self.card.driver, cuMemPoolGetAttribute(self.pool, attribute, pointer)) }?;
        Ok(value)
    }
}

impl Allocator for MemAllocAsync {
    type Block = AsyncBlock;

    fn alloc(&mut self, bytes: u64, stream: u16) -> Result<Self::Block> {
        let stream = self.streams[usize::from(stream)];
        match self.attempt(bytes, stream) {
            Err(Error::OutOfMemory(_)) => self.trim().and_then(|()| self.attempt(bytes, stream)),
            outcome => outcome,
        }
    }

    fn record_use(&mut self, block: &mut Self::Block, stream: u16) -> Result<()> {
        let other = self.streams[usize::from(stream)];
        if other != block.stream {
            block.recorded_streams.insert(other);
        }
        Ok(())
    }

    fn free(&mut self, AsyncBlock { address, stream, recorded_streams }: Self::Block) {
        let driver = self.card.driver;
        self.driver_calls += 1 + 2 * recorded_streams.len() as u64;
        for other in recorded_streams {
            // SAFETY: the event and both streams live as long as `self`.
            unsafe {
                let _ = driver.cuEventRecord(self.event, other);
                let _ = driver.cuStreamWaitEvent(stream, self.event, 0);
            }
        }
        // SAFETY: the block came from `alloc`, and no work uses it.
        let _ = unsafe { driver.cuMemFreeAsync(address, stream) };
    }

    fn trim(&mut self) -> Result<()> {
        self.driver_calls += 2;
        self.card.synchronize()?;
        // SAFETY: the default pool is always valid.
        unsafe { cu!(self.card.driver, cuMemPoolTrimTo(self.pool, 0)) }
    }

    fn synchronize(&mut self) -> Result<()> {
        self.card.synchronize()
    }

    fn usage(&mut self) -> Result<Usage> {
        Ok(Usage {
            peak_overflow: 0,
            held: self.attribute(sys::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?,
            peak_held: self.attribute(sys::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?,
            driver_calls: self.driver_calls,
        })
    }
}

impl Drop for MemAllocAsync {
    fn drop(&mut self) {
        let _ = self.trim();
        // SAFETY: the event is ours, and is not used again.
        let _ = unsafe { self.card.driver.cuEventDestroy(self.event) };
        for &stream in &self.streams {
            // SAFETY: the stream is ours, and is not used again.
            let _ = unsafe { self.card.driver.cuStreamDestroy(stream) };
        }
    }
}
