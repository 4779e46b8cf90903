//! The driver's handles, and the calls that this library makes for itself.
//!
//! A handle comes from the driver, or from the program, which answers for it as it would to the
//! driver. These calls run inside a hook, and so reach the driver directly.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::OnceLock;

use vmpool_sys::{self as sys, CUdeviceptr, CUresult, Driver};

use super::loader::driver_function;
use crate::report::say_once;

pub type Outcome<T = ()> = Result<T, CUresult>;

/// A `CUdevice`, which is the device's number.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device(pub c_int);

/// A `CUcontext`.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Context(usize);

/// A `CUstream`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream(usize);

/// A `CUmemoryPool`: one of the driver's pools, called a *mempool* here to tell it from ours.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct MemPoolHandle(usize);

/// Makes one call. `=> value` names a result that is written through a pointer.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        let driver = load()?;
        // SAFETY: the handles are valid, as the head of this file says, and pointers are to locals.
        unsafe { driver.$function($($argument),*) }.ok()
    }};
    ($function:ident($($argument:expr),*) => $value:ident) => {{
        let mut result = Default::default();
        let $value = &raw mut result;
        call!($function($($argument),*)).map(|()| result)
    }};
}

fn load() -> Outcome<&'static Driver> {
    Driver::load().map_err(|why| {
        say_once!("{why}, so the program runs with no pool");
        CUresult::NOT_SUPPORTED
    })
}

type GetState = unsafe extern "C" fn(Device, *mut c_uint, *mut c_int) -> CUresult;
type GetMemPool = unsafe extern "C" fn(*mut MemPoolHandle, Device) -> CUresult;

/// The two functions that [`Driver`] lacks.
#[inline]
fn extras() -> Outcome<(GetState, GetMemPool)> {
    // SAFETY: those are their signatures.
    let both = unsafe {
        driver_function!(cuDevicePrimaryCtxGetState(Device, *mut c_uint, *mut c_int))
            .zip(driver_function!(cuDeviceGetMemPool(*mut MemPoolHandle, Device)))
    };
    both.ok_or(CUresult::NOT_SUPPORTED)
}

/// Looks up every function of this file, so that no later call takes the loader's lock.
pub fn find_all() {
    _ = load().and_then(|_| extras());
}

/// One end of a copy between cards.
pub type PeerEnd = (CUdeviceptr, Context);

/// Copies between cards that need not reach each other's memory. With no stream, it is ordered with
/// the default streams of both, as a plain copy is.
pub fn copy_between(to: PeerEnd, from: PeerEnd, len: usize, on: Option<Stream>) -> Outcome {
    // SAFETY: those are their signatures, and the program answers for the ranges.
    let result = unsafe {
        match on {
            None => driver_function!(cuMemcpyPeer(u64, Context, u64, Context, usize))
                .map(|copy| copy(to.0, to.1, from.0, from.1, len)),
            Some(on) => {
                driver_function!(cuMemcpyPeerAsync(u64, Context, u64, Context, usize, Stream))
                    .map(|copy| copy(to.0, to.1, from.0, from.1, len, on))
            }
        }
    };
    result.unwrap_or(CUresult::NOT_SUPPORTED).ok()
}

impl Device {
    /// How many there are. Ask only once the driver has started.
    pub fn count() -> c_int {
        static COUNT: OnceLock<c_int> = OnceLock::new();
        let ask = || call!(cuDeviceGetCount(to) => to);
        COUNT
            .get()
            .copied()
            .unwrap_or_else(|| ask().map_or(0, |count| *COUNT.get_or_init(|| count)))
    }

    /// Whether it has a link to the memory of `owner`.
    pub fn can_reach(self, owner: Self) -> bool {
        let ask = || call!(cuDeviceCanAccessPeer(to, self.0, owner.0) => to);
        ask() != Ok(0)
    }

    /// The primary context with one more count on it, unless that would have to create it.
    pub fn retain_if_active(self) -> Option<Context> {
        let ((get_state, _), mut flags, mut is_active) = (extras().ok()?, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { get_state(self, &mut flags, &mut is_active) }.ok().ok()?;
        let retain = || call!(cuDevicePrimaryCtxRetain(to, self.0) => to).map(Context::new);
        (is_active != 0).then(retain)?.ok()
    }

    /// The primary context, if it is active.
    pub fn primary(self) -> Option<Context> {
        self.retain_if_active().inspect(|_| _ = self.release())
    }

    pub fn release(self) -> Outcome {
        call!(cuDevicePrimaryCtxRelease(self.0))
    }

    pub fn default_mempool(self) -> Outcome<MemPoolHandle> {
        let raw: *mut c_void = call!(cuDeviceGetDefaultMemPool(to, self.0) => to)?;
        Ok(MemPoolHandle(raw.addr()))
    }

    /// The one that `cuMemAllocAsync` draws on.
    pub fn current_mempool(self) -> Outcome<MemPoolHandle> {
        let ((_, get_mempool), mut mempool) = (extras()?, MemPoolHandle::default());
        // SAFETY: the pointer is to a local.
        unsafe { get_mempool(&mut mempool, self) }.ok().map(|()| mempool)
    }
}

impl MemPoolHandle {
    /// The device whose default mempool this is.
    pub fn default_of(self) -> Option<Device> {
        (0..Device::count()).map(Device).find(|device| device.default_mempool() == Ok(self))
    }
}

impl Context {
    fn new(raw: *mut c_void) -> Self {
        Self(raw.addr())
    }

    pub fn as_raw(self) -> *mut c_void {
        without_provenance_mut(self.0)
    }

    pub fn current() -> Outcome<Self> {
        let context = Self::new(call!(cuCtxGetCurrent(to) => to)?);
        if context.0 == 0 { Err(CUresult::INVALID_CONTEXT) } else { Ok(context) }
    }

    /// A context on the card where the driver has allocated `address`. `None` for any other memory.
    pub fn holding(address: CUdeviceptr) -> Option<Self> {
        let mut which = [
            sys::CU_POINTER_ATTRIBUTE_CONTEXT,
            sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            sys::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        ];
        // Each is wide enough for any of the four.
        let mut values = [0_usize; 4];
        let mut to = values.each_mut().map(|value| (&raw mut *value).cast());
        let mut ask =
            || call!(cuPointerGetAttributes(4, which.as_mut_ptr(), to.as_mut_ptr(), address));
        ask().ok()?;
        let [context, kind, is_managed, device] = values;
        let found =
            || if context == 0 { Device(device as c_int).primary() } else { Some(Self(context)) };
        (kind == sys::CU_MEMORYTYPE_DEVICE as usize && is_managed == 0).then(found)?
    }

    pub fn device(self) -> Outcome<Device> {
        self.enter(|| call!(cuCtxGetDevice(to) => to).map(Device))
    }

    /// Waits for all work in the context. It ruins any capture there.
    pub fn synchronize(self) -> Outcome {
        self.enter(|| call!(cuCtxSynchronize()))
    }

    /// Whether the legacy stream has nothing to run or to wait for. No capture may be open here.
    pub fn is_legacy_idle(self) -> bool {
        self.enter(|| relaxed(|| call!(cuStreamQuery(Stream::LEGACY.as_raw())))).is_ok()
    }

    /// Has the driver free a byte. That waits for all that a free waits for, and spares or refuses
    /// a capture as a free does.
    pub fn free_a_byte(self) -> Outcome {
        self.enter(|| {
            let byte = call!(cuMemAlloc(to, 1) => to)?;
            call!(cuMemFree(byte))
        })
    }

    pub fn destroy_stream(self, stream: Stream) -> Outcome {
        self.enter(|| call!(cuStreamDestroy(stream.as_raw())))
    }

    /// Runs `step` with this context current.
    fn enter<T>(self, step: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        if Self::current() == Ok(self) {
            return step();
        }
        call!(cuCtxPushCurrent(self.as_raw()))?;
        let outcome = step();
        call!(cuCtxPopCurrent(null_mut())).and(outcome)
    }
}

impl Stream {
    const NULL: Self = Self(0);
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    pub fn of(stream: &vmpool::Stream) -> Self {
        Self(stream.as_raw().addr())
    }

    pub fn as_raw(self) -> *mut c_void {
        without_provenance_mut(self.0)
    }

    /// Spreads streams over `0..places`.
    pub fn place(self, places: usize) -> usize {
        (self.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) % places
    }

    /// Gives the null stream the meaning that it has in the function that was called.
    pub fn or(self, null: Self) -> Self {
        if self == Self::NULL { null } else { self }
    }

    /// Whether it is one of those that are never created or destroyed.
    pub fn is_default(self) -> bool {
        self <= Self::PER_THREAD
    }

    /// Its context. Some questions about a stream ruin its capture, so in one it is the current context.
    pub fn likely_context(self) -> Outcome<Context> {
        if self.is_capturing() == Ok(false) { self.context() } else { Context::current() }
    }

    pub fn context(self) -> Outcome<Context> {
        call!(cuStreamGetCtx(self.as_raw(), to) => to).map(Context::new)
    }

    /// A capture that is ruined counts until it is ended.
    pub fn is_capturing(self) -> Outcome<bool> {
        let status: c_uint = call!(cuStreamIsCapturing(self.as_raw(), to) => to)?;
        Ok(status != sys::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Ends the capture, and keeps no graph.
    pub fn abandon_capture(self) -> Outcome {
        call!(cuStreamEndCapture(self.as_raw(), null_mut()))
    }

    pub fn synchronize(self) -> Outcome {
        relaxed(|| call!(cuStreamSynchronize(self.as_raw())))
    }
}

/// Runs `step` in relaxed capture mode, so that it ruins no capture on another stream.
fn relaxed(step: impl FnOnce() -> Outcome) -> Outcome {
    let mut mode = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
    call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
    let outcome = step();
    call!(cuThreadExchangeStreamCaptureMode(&mut mode)).and(outcome)
}
