//! The pool of one context.

use std::ptr::without_provenance_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use vmpool::{Pool, Ticket};
use vmpool_c::vmpool_status::{VMPOOL_OK, VMPOOL_OUT_OF_MEMORY};
use vmpool_c::{self as c, vmpool_pool};
use vmpool_lock::sync::Unpoisoned;
use vmpool_sys::{CUdeviceptr, CUresult};

use super::blocks::{self, Block};
use super::imports::Imports;
use super::mempool::MemPool;
use super::periods::Periods;
use super::stream_uses::StreamUses;
use crate::driver::{Context, Device, Outcome, Stream};
use crate::entry::settings;
use crate::report::say;

/// What textures need of an address or a pitch. Programs count on the driver to give it.
pub const ALIGNMENT: usize = 512;

pub struct ContextPool {
    pub context: Context,
    pub device: Device,
    /// It is the device's primary context, and the pool has a count on it.
    pub is_primary: bool,
    /// How many pools this process had opened on the device before it.
    pub earlier: usize,
    pub left_to_driver: AtomicU64,
    pool: Pool,
    handle: vmpool_pool,
    /// The program's own, which it may destroy.
    pub streams: StreamUses,
    has_served_default_stream: AtomicBool,
    imports: Mutex<Imports>,
    /// The devices that it has been opened to, as far as they have a link.
    peers: Mutex<Vec<Device>>,
    earlier_periods: Periods,
}

/// Why the pool did not serve a request.
pub enum Refusal {
    /// There is no room under the pool's limit, with the pool's own words for that.
    Limit(String),
    /// There is none on the card.
    CardFull,
    /// The driver may serve it, or else gives its own reason.
    AskTheDriver,
}

impl From<CUresult> for Refusal {
    fn from(_: CUresult) -> Self {
        Self::AskTheDriver
    }
}

impl ContextPool {
    /// `earlier` is how many pools this process has opened on the device. `gate` runs each step that
    /// another process has ordered.
    ///
    /// # Safety
    /// The context lasts until the pool is closed.
    pub unsafe fn open(
        context: Context,
        device: Device,
        is_primary: bool,
        earlier: usize,
        gate: impl Fn(&mut dyn FnMut()) + Send + Sync + 'static,
    ) -> vmpool::Result<Self> {
        // This pool copies nothing, and loading a kernel would wait for those of the program.
        let builder = Pool::builder().copy_kernel(false);
        let builder = builder.remote_control(true).share(settings().share).gate_orders(gate);
        // SAFETY: passed on to the caller.
        let mut builder = unsafe { builder.context(context.as_raw()) };
        if let Some(bytes) = settings().limit {
            builder = builder.limit(bytes);
        }
        if let Some(bytes) = settings().max_chunk {
            builder = builder.max_chunk(bytes);
        }
        builder = builder.overflow(settings().overflow.unwrap_or(0));
        builder = builder.headroom(settings().headroom.unwrap_or(0));
        if let Some(path) = settings().trace_path(device.0, earlier) {
            builder = builder.record_trace(path);
        }
        let pool = builder.build()?;
        let handle = vmpool_pool::around(pool.clone());
        // SAFETY: the pool's own stream lasts as long as the handle. A failure only costs time later.
        unsafe { c::vmpool_retain_stream(Some(&handle), pool.stream().as_raw()) };
        let (left_to_driver, streams, imports, peers, earlier_periods) = Default::default();
        Ok(Self {
            context,
            device,
            is_primary,
            earlier,
            left_to_driver,
            pool,
            handle,
            streams,
            has_served_default_stream: AtomicBool::new(false),
            imports,
            peers,
            earlier_periods,
        })
    }

    pub fn imports(&self) -> MutexGuard<'_, Imports> {
        self.imports.lock().unpoisoned()
    }

    pub fn import(&self, ticket: Ticket) -> vmpool::Result<CUdeviceptr> {
        self.imports().open(&self.pool, ticket)
    }

    /// A block that any stream may use at once.
    pub fn allocate_plain(&self, len: usize) -> Result<CUdeviceptr, Refusal> {
        let stream = Stream::of(self.pool.stream());
        let start = self.allocate(len, stream, None)?;
        // The stream runs no work, but may have been made to wait for the memory's last user.
        stream.synchronize().inspect_err(|_| _ = self.free(start))?;
        Ok(start)
    }

    /// A block for work that is queued on `stream`, which is of this context, from now on.
    pub fn allocate(
        &self,
        len: usize,
        stream: Stream,
        mempool: Option<&'static MemPool>,
    ) -> Result<CUdeviceptr, Refusal> {
        // SAFETY: the stream is not destroyed while a block is counted on it.
        let allocated = unsafe { self.handle.alloc(len, ALIGNMENT, stream.as_raw()) };
        let start = allocated.map_err(|failure| match *failure.0 {
            // The driver could not be kept to a headroom, or to a limit that was set from outside.
            (VMPOOL_OUT_OF_MEMORY, why) if self.is_bounded() => Refusal::Limit(why),
            (VMPOOL_OUT_OF_MEMORY, _) => Refusal::CardFull,
            _ => Refusal::AskTheDriver,
        })? as CUdeviceptr;
        let (id, device, context) = (blocks::fresh_id(), self.device, Some(self.context));
        let block = Block { start, len, id, device, context, stream, mempool, syncs_memops: false };
        blocks::insert(block);
        if stream.is_default() && !self.has_served_default_stream() {
            self.has_served_default_stream.store(true, Relaxed);
        }
        if is_on_created_stream(&block) && self.streams.add(stream) {
            // SAFETY: it is released before it is destroyed. A failure only costs time later.
            unsafe { c::vmpool_retain_stream(Some(&self.handle), stream.as_raw()) };
        }
        Ok(start)
    }

    /// Frees a block after the work that is queued on its own stream.
    pub fn free(&self, start: CUdeviceptr) -> Outcome {
        self.free_after(start, None)
    }

    /// As [`free`](Self::free), and also after the work on `other`, which is of this context.
    pub fn free_after(&self, start: CUdeviceptr, other: Option<Stream>) -> Outcome {
        let pointer = without_provenance_mut(start as usize);
        if let Some(other) = other
            // SAFETY: the program is in a call that names the stream, and the block is freed in it.
            && unsafe { c::vmpool_record_use(pointer, other.as_raw()) } != VMPOOL_OK
        {
            other.synchronize()?;
        }
        // It is forgotten first, since another thread may get the address at once.
        let block = blocks::remove(start, Some(self.context)).ok_or(CUresult::INVALID_VALUE)?;
        let is_freed = c::vmpool_free(pointer) == VMPOOL_OK;
        if is_on_created_stream(&block) && self.end_stream_use(block.stream) {
            // The program has been told that this worked.
            _ = self.context.destroy_stream(block.stream);
        }
        if is_freed { Ok(()) } else { Err(CUresult::UNKNOWN) }
    }

    /// Notes that a block of `stream` is gone, or that the program has destroyed the stream. Says
    /// whether the driver may now destroy it.
    pub fn end_stream_use(&self, stream: Stream) -> bool {
        let is_last = self.streams.remove(stream);
        if is_last {
            c::vmpool_release_stream(Some(&self.handle), stream.as_raw());
        }
        is_last
    }

    pub fn has_served_default_stream(&self) -> bool {
        self.has_served_default_stream.load(Relaxed)
    }

    /// Whether it has no live block.
    pub fn is_empty(&self) -> bool {
        self.handle.usage.blocks() == 0
    }

    /// The bytes that are held and free, and that a request of any size could have.
    pub fn cache(&self) -> usize {
        let stats = self.pool.stats();
        stats.cached + stats.waiting
    }

    fn is_bounded(&self) -> bool {
        self.limit().is_some() || settings().headroom.is_some_and(|bytes| bytes > 0)
    }

    /// Its own, which another process may have lowered.
    pub fn limit(&self) -> Option<usize> {
        self.pool.limit()
    }

    /// Starts the sweeper's next period, and gives the cache that the last has shown a need for.
    pub fn end_period(&self) -> usize {
        self.earlier_periods.end_one(&self.handle)
    }

    /// Gives back the cache beyond `keep` bytes, with no wait for the GPU. Says whether that is done.
    pub fn try_shed(&self, keep: usize) -> bool {
        let stats = self.pool.stats();
        let excess = (stats.cached + stats.waiting).saturating_sub(keep);
        if excess < self.pool.granule() {
            return true;
        }
        let released = self.pool.try_trim_to(stats.held.saturating_sub(excess)).unwrap_or(0);
        if released > 0 && keep == 0 {
            // This also lets idle addresses go, and makes the pool cheaper to fill again.
            self.try_trim();
        }
        released + self.pool.granule() > excess
    }

    /// The most that a request could have under the limit, if there is one.
    pub fn room(&self) -> Option<usize> {
        let stats = self.pool.limit().map(|_| self.pool.stats())?;
        let kept = stats.held.saturating_sub(stats.cached + stats.waiting);
        Some((stats.limit - stats.limit % self.pool.granule()).saturating_sub(kept))
    }

    /// Says whether the driver got anything back.
    pub fn trim(&self) -> bool {
        self.pool.trim().is_ok_and(|bytes| bytes > 0)
    }

    /// The same, with no wait for the GPU.
    pub fn try_trim(&self) -> bool {
        self.pool.try_trim().is_ok_and(|bytes| bytes > 0)
    }

    pub fn has_peer(&self, peer: Device) -> bool {
        self.peers.lock().unpoisoned().contains(&peer)
    }

    /// It leaves out a device that has no link to this one.
    pub fn allow_peer(&self, peer: Device) -> vmpool::Result<()> {
        if peer.can_reach(self.device) {
            self.pool.allow_peer(peer.0.unsigned_abs())?;
        }
        self.peers.lock().unpoisoned().push(peer);
        Ok(())
    }

    /// Tells of a trace that could not be written, and gives the report if the user wants one.
    pub fn report(&self) {
        if let Err(error) = self.pool.flush_trace() {
            say(error);
        }
        if !settings().report {
            return;
        }
        let stats = self.pool.stats();
        let (served, left) = (self.handle.usage.allocations(), self.left_to_driver.load(Relaxed));
        let mib = |bytes| bytes as f64 / f64::from(1 << 20);
        let [live, held] = self.earlier_periods.peaks(&self.handle).map(mib);
        let lines = [
            format!("process {}, device {}", std::process::id(), self.pool.device()),
            format!("  allocations  {served} from the pool, {left} left to the driver"),
            format!("  peak         {live:.2} MiB live, {held:.2} MiB held"),
            format!("  at the end   {stats}"),
        ];
        say(lines.join("\n"));
    }

    /// Frees what the end of the context frees, and parts the pool from that. Gives it back if
    /// stream-ordered blocks still need it, since those stay valid.
    pub fn close(self: Arc<Self>) -> Option<Arc<Self>> {
        if !self.is_empty() {
            // It fails if the context is dead, and then nothing runs.
            _ = self.context.synchronize();
        }
        blocks::end_context(self.context).into_iter().for_each(|start| _ = self.free(start));
        drop(self.imports().take_all());
        // Even a pool that is dropped lives on while another process has one of its blocks.
        let (end, device, is_primary) = (self.pool.context_ender(), self.device, self.is_primary);
        self.trim();
        let survivor = Some(self).filter(|pool| !pool.is_empty());
        end();
        // In a context that has had a fault, the fences have only failed so far.
        survivor.as_ref().inspect(|pool| _ = pool.try_trim());
        if is_primary {
            _ = device.release();
        }
        survivor
    }
}

/// Whether the block's stream is one that the program can destroy.
fn is_on_created_stream(block: &Block) -> bool {
    block.mempool.is_some() && !block.stream.is_default()
}
