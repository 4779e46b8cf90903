//! The backend on the real driver.

mod capture;
mod context;
mod copy;
mod default_streams;
mod green;
mod staging;

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{null_mut, without_provenance_mut};

use vmpool_sys::{self as sys, CUevent, CUstream};

pub(crate) use self::capture::CaptureCheck;
pub(crate) use self::context::{Context, Keeper, out};
use self::copy::CopyKernel;
use self::default_streams::GreenWork;
use self::staging::Staging;
use super::{
    Address, Backend, Call, ChunkHandle, Code, EventHandle, MemoryInfo, MemoryKind, Outcome,
    Pattern, Purpose, StreamHandle, StreamId, Stretch, Transfer, host_memory_info,
};
use crate::error::{Error, ErrorKind, Result};
use crate::tuning::MAX_STAGED_UPLOAD;

pub(crate) struct Cuda {
    pub context: Context,
    kind: MemoryKind,
    /// Where chunks are created.
    location: sys::CUmemLocation,
    sharing: Sharing,
    granule: usize,
    staging: Staging,
    copy_kernel: Option<CopyKernel>,
}

/// What chunks are fit for beyond this process. It must be asked for when one is created.
#[derive(Clone, Copy, Default, PartialEq)]
struct Sharing {
    has_rdma: bool,
    handle_types: c_uint,
}

/// Makes one driver call in the backend's context. `=> value` names a result written by pointer.
/// A `lasting` call is made even once the context has ended.
macro_rules! call {
    (lasting $cuda:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: as below.
        $cuda.context.enter_if_alive(|driver| Code::check(unsafe { driver.$function($($argument),*) }))
    };
    ($cuda:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: handles and ranges are valid by the contract of `Backend`, and the other
        // pointers are to locals of the types that the function expects.
        $cuda.context.enter(|driver| Code::check(unsafe { driver.$function($($argument),*) }))
    };
    ($cuda:ident.$function:ident($($argument:expr),*) => $value:ident) => {
        // SAFETY: as above, and `out` points `$value` at a value of the type written.
        $cuda.context.enter(|driver| out(|$value| unsafe { driver.$function($($argument),*) }))
    };
}

impl StreamHandle {
    #[inline]
    pub fn as_raw(self) -> CUstream {
        self.0 as CUstream
    }
}

impl EventHandle {
    fn as_raw(self) -> CUevent {
        self.0 as CUevent
    }
}

fn on_device(id: c_int) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CU_MEM_LOCATION_TYPE_DEVICE, id }
}

/// The host memory that is nearest to the device.
fn on_host(context: &Context) -> sys::CUmemLocation {
    // A machine without NUMA answers -1, and has node 0.
    let id = context.attribute(sys::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID).unwrap_or(0).max(0);
    sys::CUmemLocation { type_: sys::CU_MEM_LOCATION_TYPE_HOST_NUMA, id }
}

impl Cuda {
    pub fn new(context: Context, kind: MemoryKind) -> Result<Self> {
        let unsupported = |what: &str| {
            Error::new(ErrorKind::Unsupported, format!("this GPU or its driver lacks {what}"))
        };
        let (needed, what) = match kind {
            MemoryKind::Managed => (
                sys::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
                "managed memory that the CPU may touch while kernels run",
            ),
            _ => (
                sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                "virtual memory management, as some vGPU profiles do",
            ),
        };
        if context.attribute(needed).map_err(|code| Error::driver(Call::DeviceAttribute, code))?
            == 0
        {
            return Err(unsupported(what));
        }
        let location = match kind {
            MemoryKind::Pinned => on_host(&context),
            _ => on_device(context.device),
        };
        let (sharing, staging, copy_kernel) = Default::default();
        let mut cuda = Self { context, kind, location, sharing, granule: 0, staging, copy_kernel };
        let properties = cuda.properties(sharing);
        let minimum = sys::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        cuda.granule =
            call!(cuda.cuMemGetAllocationGranularity(size, &properties, minimum) => size).map_err(
                |code| match kind {
                    MemoryKind::Pinned => unsupported(&format!(
                        "chunks of pinned memory, which need CUDA 12.2: {code}"
                    )),
                    _ => unsupported(&format!("chunks of {kind:?} memory: {code}")),
                },
            )?;
        if kind == MemoryKind::Device {
            cuda.sharing = cuda.advertised_sharing();
        }
        Ok(cuda)
    }

    /// Loads the kernel for large copies. Unless it `may_wait` for running kernels, it does so only
    /// where that cannot be needed. Without the kernel the driver does all copies.
    pub fn load_copy_kernel(&mut self, may_wait: bool) {
        if self.kind == MemoryKind::Device && (may_wait || CopyKernel::loads_at_once(&self.context))
        {
            // It fails on a full card, or with the driver's compiler turned off.
            self.copy_kernel = CopyKernel::load(&self.context).ok();
        }
    }

    /// Gives up as little of what chunks are fit for as it takes for a chunk that `works`.
    pub fn narrow_sharing(&mut self, works: impl Fn(&Self) -> bool) {
        let all = self.sharing;
        let choices = [all, Sharing { has_rdma: false, ..all }, Sharing { handle_types: 0, ..all }];
        for sharing in choices.into_iter().filter(|&it| it != Sharing::default()) {
            self.sharing = sharing;
            if works(self) {
                return;
            }
        }
        self.sharing = Sharing::default();
    }

    /// Queues a copy if the kernel suits it, and says whether it did.
    ///
    /// # Safety
    /// As for [`Backend::copy`], but the stream may be of any context.
    pub unsafe fn try_copy(
        &self,
        to: Address,
        from: Address,
        len: usize,
        on: StreamHandle,
    ) -> bool {
        // SAFETY: the kernel is of this context, and the rest is the caller's promise.
        self.copy_kernel.is_some_and(|it| unsafe { it.try_copy(&self.context, to, from, len, on) })
    }

    fn properties(&self, Sharing { has_rdma, handle_types }: Sharing) -> sys::CUmemAllocationProp {
        sys::CUmemAllocationProp {
            type_: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: handle_types,
            location: self.location,
            allocFlags: sys::CUmemAllocationFlags {
                gpuDirectRDMACapable: has_rdma.into(),
                ..Default::default()
            },
            ..Default::default()
        }
    }

    /// Network cards may register chunks, and libraries such as NCCL export them, if the device can.
    fn advertised_sharing(&self) -> Sharing {
        let has = |attribute| self.context.attribute(attribute) == Ok(1);
        let has_rdma = has(sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        let exports = has(sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
        let handle_types = if exports { sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR } else { 0 };
        Sharing { has_rdma, handle_types }
    }

    /// Runs `queue`, which leaves work or a wait on `stream`, in order with green contexts' work.
    fn in_order(&self, stream: StreamHandle, queue: impl FnOnce() -> Outcome) -> Outcome {
        let green = GreenWork::follow(&self.context, stream)?;
        queue().and(green.map_or(Ok(()), GreenWork::resume))
    }

    /// Gives `value` if the pool was parted from its context. Its work has then gone with that, so the
    /// pool can still take frees and give its memory back. After a reset that nobody announced, the
    /// program may have queued more work on its blocks, so fences fail.
    fn or_ended<T>(&self, outcome: Outcome<T>, value: T) -> Outcome<T> {
        outcome.or_else(|code| self.context.is_parted().then_some(value).ok_or(code))
    }

    /// For a call that gives up what the end of the context has taken with it.
    fn or_gone(&self, outcome: Outcome) -> Outcome {
        if self.context.has_ended() { Ok(()) } else { outcome }
    }

    /// Waits for the work on `stream`, whether or not all of it could be `queued`.
    fn outwait(&self, queued: Outcome, stream: CUstream) -> Outcome {
        let waited = call!(self.cuStreamSynchronize(stream));
        // If that fails too, the context is dead and nothing runs.
        queued.and(waited.inspect_err(|_| _ = self.synchronize()))
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.staging.finish(self);
    }
}

#[cfg(feature = "cudarc")]
impl dyn Backend {
    /// The CUDA context, unless this backend only imitates one.
    pub(crate) fn context(&self) -> Option<&Context> {
        self.downcast::<Cuda>().map(|cuda| &cuda.context)
    }
}

impl Backend for Cuda {
    fn machine(&self) -> usize {
        0
    }

    fn ordinal(&self) -> u32 {
        self.context.device.unsigned_abs()
    }

    fn card_id(&self) -> Outcome<u128> {
        call!(self.cuDeviceGetUuid(uuid, self.context.device) => uuid).map(u128::from_be_bytes)
    }

    fn granule(&self) -> usize {
        self.granule
    }

    fn can_export(&self) -> bool {
        self.sharing.handle_types != 0
    }

    fn memory_info(&self) -> Outcome<MemoryInfo> {
        if self.kind == MemoryKind::Pinned {
            return Ok(host_memory_info());
        }
        // Each trim ends with this look, and a parted pool has no room.
        self.or_ended(self.context.memory_info(), MemoryInfo { free: 0, total: 0 })
    }

    fn can_be_reached_by(&self, peer: u32) -> Outcome<bool> {
        let peer = c_int::try_from(peer).map_err(|_| Code::INVALID_DEVICE)?;
        let can = call!(self.cuDeviceCanAccessPeer(can, peer, self.context.device) => can)?;
        Ok(can != 0 || self.kind != MemoryKind::Device)
    }

    fn reserve(&self, len: usize, align: usize) -> Outcome<Address> {
        call!(self.cuMemAddressReserve(at, len, align, 0, 0) => at).map(|at| at as Address)
    }

    unsafe fn unreserve(&self, address: Address, len: usize) -> Outcome {
        call!(lasting self.cuMemAddressFree(address as u64, len))
    }

    fn create(&self, len: usize, purpose: Purpose) -> Outcome<ChunkHandle> {
        let properties = match purpose {
            Purpose::General | Purpose::Dedicated => self.properties(self.sharing),
            Purpose::Overflow => sys::CUmemAllocationProp {
                location: on_host(&self.context),
                ..self.properties(Sharing::default())
            },
        };
        call!(self.cuMemCreate(chunk, len, &properties, 0) => chunk).map(ChunkHandle)
    }

    unsafe fn release(&self, chunk: ChunkHandle) -> Outcome {
        call!(lasting self.cuMemRelease(chunk.0))
    }

    unsafe fn export(&self, chunk: ChunkHandle) -> Outcome<(OwnedFd, u64)> {
        let (mut fd, kind): (c_int, _) = (-1, sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
        call!(self.cuMemExportToShareableHandle((&raw mut fd).cast(), chunk.0, kind, 0))?;
        // SAFETY: the descriptor is new, and the driver leaves it to us to close.
        (fd >= 0).then(|| (unsafe { OwnedFd::from_raw_fd(fd) }, 0)).ok_or(Code::UNKNOWN)
    }

    fn import(&self, file: BorrowedFd<'_>, _: Stretch) -> Outcome<ChunkHandle> {
        // The driver takes the descriptor's number in place of a pointer.
        let fd = without_provenance_mut(file.as_raw_fd() as usize);
        let kind = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        call!(self.cuMemImportFromShareableHandle(chunk, fd, kind) => chunk).map(ChunkHandle)
    }

    unsafe fn map(&self, address: Address, len: usize, chunk: ChunkHandle) -> Outcome {
        call!(self.cuMemMap(address as u64, len, 0, chunk.0, 0))
    }

    unsafe fn set_access(&self, address: Address, len: usize, peers: &[u32]) -> Outcome {
        let cpu = (self.kind == MemoryKind::Pinned).then_some(self.location);
        let devices = peers.iter().map(|&peer| peer as c_int).chain([self.context.device]);
        let flags = sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access: Vec<_> = (devices.map(on_device).chain(cpu))
            .map(|location| sys::CUmemAccessDesc { location, flags })
            .collect();
        call!(self.cuMemSetAccess(address as u64, len, access.as_ptr(), access.len()))
    }

    unsafe fn unmap(&self, address: Address, len: usize) -> Outcome {
        call!(lasting self.cuMemUnmap(address as u64, len))
    }

    fn allocate_managed(&self, len: usize) -> Outcome<Address> {
        call!(self.cuMemAllocManaged(at, len, sys::CU_MEM_ATTACH_GLOBAL) => at)
            .map(|at| at as Address)
    }

    unsafe fn free_managed(&self, address: Address) -> Outcome {
        call!(self.cuMemFree(address as u64))
    }

    unsafe fn pin(&self, start: Address, len: usize) -> Outcome {
        call!(self.cuMemHostRegister(start as *mut c_void, len, 0))
    }

    unsafe fn unpin(&self, start: Address) -> Outcome {
        self.or_gone(call!(self.cuMemHostUnregister(start as *mut c_void)))
    }

    fn create_stream(&self) -> Outcome<StreamHandle> {
        let stream = call!(self.cuStreamCreate(stream, sys::CU_STREAM_NON_BLOCKING) => stream)?;
        Ok(StreamHandle(stream as usize))
    }

    unsafe fn destroy_stream(&self, stream: StreamHandle) -> Outcome {
        self.or_gone(call!(self.cuStreamDestroy(stream.as_raw())))
    }

    unsafe fn stream_id(&self, stream: StreamHandle) -> Outcome<StreamId> {
        if call!(self.cuStreamGetCtx(stream.as_raw(), owner) => owner)? != self.context.handle() {
            return Err(Code::INVALID_CONTEXT);
        }
        call!(self.cuStreamGetId(stream.as_raw(), id) => id).map(StreamId)
    }

    unsafe fn has_id(&self, stream: StreamHandle, id: StreamId) -> Outcome<bool> {
        // SAFETY: the stream is live, and `out` passes a pointer to an id.
        let ask =
            |driver: &sys::Driver| out(|to| unsafe { driver.cuStreamGetId(stream.as_raw(), to) });
        // Entering the context costs more than the call, so it is only the second try.
        ask(self.context.driver).or_else(|_| self.context.enter(ask)).map(|actual| actual == id.0)
    }

    unsafe fn is_capturing(&self, stream: StreamHandle) -> Outcome<bool> {
        let (is_default, stream) = (stream.is_default(), stream.as_raw());
        // SAFETY: the stream is live, and `out` passes a pointer to a status.
        let ask =
            |driver: &sys::Driver| out(|to| unsafe { driver.cuStreamIsCapturing(stream, to) });
        // The caller's default stream may be a green context's, which a fence here would reach too.
        let is_green_capturing = || {
            green::is_counted(self.context.device)
                && !green::is_outside_captures(self.context.driver, stream)
        };
        // Only the default streams need a current context.
        let status = match is_default {
            true => self.context.enter(ask),
            false => self.context.unless_ended(|| ask(self.context.driver)),
        };
        match status {
            Ok(sys::CU_STREAM_CAPTURE_STATUS_NONE) => Ok(is_default && is_green_capturing()),
            Ok(_) => Ok(true),
            Err(Code::STREAM_CAPTURE_IMPLICIT) => Ok(true),
            Err(code) => self.or_ended(Err(code), false),
        }
    }

    unsafe fn capture_id(&self, stream: StreamHandle) -> Outcome<u64> {
        let (stream, mut status) = (stream.as_raw(), 0);
        let (graph, nodes, count) = (null_mut(), null_mut(), null_mut());
        match call!(self.cuStreamGetCaptureInfo(stream, &mut status, id, graph, nodes, count) => id)
        {
            Err(Code::STREAM_CAPTURE_IMPLICIT) => Ok(0),
            outcome => outcome,
        }
    }

    unsafe fn synchronize_stream(&self, stream: StreamHandle) -> Outcome {
        let followed = GreenWork::follow(&self.context, stream);
        self.or_ended(followed.and_then(|_| call!(self.cuStreamSynchronize(stream.as_raw()))), ())
    }

    fn synchronize(&self) -> Outcome {
        self.or_ended(call!(self.cuCtxSynchronize()), ())
    }

    fn create_event(&self) -> Outcome<EventHandle> {
        let event = call!(self.cuEventCreate(event, sys::CU_EVENT_DISABLE_TIMING) => event);
        Ok(EventHandle(self.or_ended(event, null_mut())? as usize))
    }

    unsafe fn destroy_event(&self, event: EventHandle) -> Outcome {
        self.or_gone(call!(self.cuEventDestroy(event.as_raw())))
    }

    unsafe fn record(&self, event: EventHandle, stream: StreamHandle) -> Outcome {
        let record = |_| call!(self.cuEventRecord(event.as_raw(), stream.as_raw()));
        self.or_ended(GreenWork::follow(&self.context, stream).and_then(record), ())
    }

    unsafe fn has_passed(&self, event: EventHandle) -> Outcome<bool> {
        match self.or_ended(call!(self.cuEventQuery(event.as_raw())), ()) {
            Err(Code::NOT_READY) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    unsafe fn synchronize_event(&self, event: EventHandle) -> Outcome {
        self.or_ended(call!(self.cuEventSynchronize(event.as_raw())), ())
    }

    unsafe fn wait_event(&self, stream: StreamHandle, event: EventHandle) -> Outcome {
        self.in_order(stream, || call!(self.cuStreamWaitEvent(stream.as_raw(), event.as_raw(), 0)))
    }

    unsafe fn upload(&self, to: Address, from: &[u8], stream: StreamHandle) -> Outcome {
        let raw = stream.as_raw();
        let queue = |from: &[u8]| {
            let (to, from, len) = (to as u64, from.as_ptr().cast(), from.len());
            self.in_order(stream, || call!(self.cuMemcpyHtoDAsync(to, from, len, raw)))
        };
        if from.len() > MAX_STAGED_UPLOAD {
            return self.outwait(queue(from), raw);
        }
        let (event, copy) = (self.staging.take_event(self)?, from.to_vec());
        let queued = queue(&copy).and_then(|()| call!(self.cuEventRecord(event.as_raw(), raw)));
        let outcome = if queued.is_ok() { queued } else { self.outwait(queued, raw) };
        self.staging.keep(event, copy);
        outcome
    }

    unsafe fn download(&self, to: &mut [u8], from: Address, stream: StreamHandle) -> Outcome {
        GreenWork::follow(&self.context, stream)?;
        let stream = stream.as_raw();
        let queued =
            call!(self.cuMemcpyDtoHAsync(to.as_mut_ptr().cast(), from as u64, to.len(), stream));
        self.outwait(queued, stream)
    }

    unsafe fn transfer(&self, transfer: Transfer, stream: StreamHandle) -> Outcome {
        let (card, host, raw) = (transfer.card as u64, transfer.host as *mut _, stream.as_raw());
        self.in_order(stream, || match transfer.is_upload {
            true => call!(self.cuMemcpyHtoDAsync(card, host, transfer.len, raw)),
            false => call!(self.cuMemcpyDtoHAsync(host, card, transfer.len, raw)),
        })
    }

    unsafe fn copy(&self, to: Address, from: Address, len: usize, stream: StreamHandle) -> Outcome {
        // SAFETY: the caller's promise.
        let copy = |driver: &sys::Driver| unsafe {
            if self.try_copy(to, from, len, stream) {
                return Ok(());
            }
            Code::check(driver.cuMemcpyDtoDAsync(to as u64, from as u64, len, stream.as_raw()))
        };
        self.in_order(stream, || self.context.enter(copy))
    }

    unsafe fn fill(&self, to: Address, len: usize, with: Pattern, stream: StreamHandle) -> Outcome {
        let (to, raw) = (to as u64, stream.as_raw());
        self.in_order(stream, || match with {
            Pattern::U8(value) => call!(self.cuMemsetD8Async(to, value, len, raw)),
            Pattern::U16(value) => call!(self.cuMemsetD16Async(to, value, len / 2, raw)),
            Pattern::U32(value) => call!(self.cuMemsetD32Async(to, value, len / 4, raw)),
        })
    }

    unsafe fn prefetch(&self, at: Address, len: usize, to_card: bool, on: StreamHandle) -> Outcome {
        let to = if to_card { self.context.device } else { sys::CU_DEVICE_CPU };
        self.in_order(on, || call!(self.cuMemPrefetchAsync(at as u64, len, to, on.as_raw())))
    }
}
