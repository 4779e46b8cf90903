//! The driver's handles, and the calls that this library makes for itself.
//!
//! A handle comes from the driver, or from the program, which answers for it as it would to the
//! driver. These calls run inside a hook, and so reach the driver directly.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{null_mut, without_provenance_mut};

use vmpool_sys::{self as sys, CUresult, Driver};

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

impl Device {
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
        let count = || call!(cuDeviceGetCount(to) => to);
        (0..count().ok()?).map(Device).find(|device| device.default_mempool() == Ok(self))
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

    pub fn device(self) -> Outcome<Device> {
        self.enter(|| call!(cuCtxGetDevice(to) => to).map(Device))
    }

    /// Waits for all work in the context. It ruins any capture there.
    pub fn synchronize(self) -> Outcome {
        self.enter(|| call!(cuCtxSynchronize()))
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
    const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    pub fn of(stream: &vmpool::Stream) -> Self {
        Self(stream.as_raw().addr())
    }

    pub fn as_raw(self) -> *mut c_void {
        without_provenance_mut(self.0)
    }

    /// Gives the null stream its usual meaning.
    pub fn or_legacy(self) -> Self {
        if self == Self::NULL { Self::LEGACY } else { self }
    }

    /// Gives the null stream the meaning that it has in a `_ptsz` function.
    pub fn or_per_thread(self) -> Self {
        if self == Self::NULL { Self::PER_THREAD } else { self }
    }

    /// Whether it is one of those that are never created or destroyed.
    pub fn is_default(self) -> bool {
        self <= Self::PER_THREAD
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

    /// In relaxed mode, so that it ruins no capture on another stream.
    pub fn synchronize(self) -> Outcome {
        let mut mode = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
        call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
        let outcome = call!(cuStreamSynchronize(self.as_raw()));
        call!(cuThreadExchangeStreamCaptureMode(&mut mode)).and(outcome)
    }
}
