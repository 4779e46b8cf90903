//! A CUDA context, and how to make a call in it from any thread without leaving a mark.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use vmpool_sys::{self as sys, CUcontext, CUdevice, CUresult, Driver};

use super::super::{Code, MemoryInfo, Outcome, available_host_memory};
use super::green;
use crate::error::{Error, ErrorKind, Result};
use crate::sync::Backoff;

/// Keeps another library's handle alive for as long as the pool uses it.
pub(crate) type Keeper = Box<dyn Keep>;

pub(crate) trait Keep: Any + Send + Sync {
    /// Whether nothing else has the handle.
    fn is_unique(&self) -> bool;
}

impl<T: Any + Send + Sync> Keep for Arc<T> {
    fn is_unique(&self) -> bool {
        Self::strong_count(self) == 1
    }
}

pub(crate) struct Context {
    pub driver: &'static Driver,
    pub device: CUdevice,
    /// A `CUcontext`, kept as a number because any thread may use it.
    handle: usize,
    lifetime: Lifetime,
    /// Whether this value started the context, so that no kernel was running in it.
    pub is_new: bool,
    /// The program has reset or destroyed it, so the handles that were made in it are stale.
    has_ended: AtomicBool,
    /// It was said so beforehand, and no block is allocated from now on.
    is_parted: AtomicBool,
    /// How many calls are using such handles just now.
    users: AtomicUsize,
}

thread_local! {
    /// Whether a pool has made its context current here, in place of the thread's own.
    static HAS_SWITCHED: Cell<bool> = const { Cell::new(false) };
}

enum Lifetime {
    /// We hold a count on the device's primary context, which a reset ends all the same.
    Retained {
        id: Option<u64>,
    },
    Borrowed {
        _keeper: Option<Keeper>,
    },
}

/// Calls a driver function whose result comes back through a pointer.
pub(crate) fn out<T: Default>(call: impl FnOnce(*mut T) -> CUresult) -> Outcome<T> {
    let mut value = T::default();
    Code::check(call(&mut value)).map(|()| value)
}

fn start_driver() -> Result<&'static Driver> {
    let driver = Driver::load().map_err(|why| Error::new(ErrorKind::NoDriver, why))?;
    // SAFETY: `cuInit` takes no pointer.
    Code::check(unsafe { driver.cuInit(0) }).map_err(|code| unusable("cuInit", code))?;
    Ok(driver)
}

fn unusable(call: &str, code: Code) -> Error {
    let hint = code.start_up_hint().map(|hint| format!("; {hint}")).unwrap_or_default();
    Error::new(
        ErrorKind::NoDriver,
        format_args!("there is no usable GPU: {call} gave {code}{hint}"),
    )
}

impl Context {
    /// The context that the CUDA runtime, and so nearly every library, uses on a device.
    pub fn primary(ordinal: u32) -> Result<Self> {
        let driver = start_driver()?;
        // SAFETY: `out` passes a pointer to a value of the type that the call writes.
        let count = out(|count| unsafe { driver.cuDeviceGetCount(count) })
            .map_err(|code| unusable("cuDeviceGetCount", code))?;
        let ordinal = c_int::try_from(ordinal).ok().filter(|&n| n < count).ok_or_else(|| {
            Error::invalid(format_args!("there is no device {ordinal}: the driver sees {count}"))
        })?;
        // SAFETY: as above.
        let device = out(|device| unsafe { driver.cuDeviceGet(device, ordinal) })
            .map_err(|code| unusable("cuDeviceGet", code))?;
        // SAFETY: as above, and the flags go to a temporary.
        let is_active = out(|it| unsafe { driver.cuDevicePrimaryCtxGetState(device, &mut 0, it) });
        // SAFETY: as above.
        let handle = out(|handle| unsafe { driver.cuDevicePrimaryCtxRetain(handle, device) })
            .map_err(|code| unusable("cuDevicePrimaryCtxRetain", code))?;
        // SAFETY: as above.
        let id = out(|id| unsafe { driver.cuCtxGetId(handle, id) }).ok();
        let lifetime = Lifetime::Retained { id };
        let (handle, is_new) = (handle as usize, is_active == Ok(0));
        let (has_ended, is_parted, users) = Default::default();
        Ok(Self { driver, device, handle, lifetime, is_new, has_ended, is_parted, users })
    }

    /// # Safety
    /// `handle` is null, which is refused, or a context that outlives the result.
    pub unsafe fn borrow(handle: CUcontext, keeper: Option<Keeper>) -> Result<Self> {
        if handle.is_null() {
            return Err(Error::invalid("the context handle is null"));
        }
        let driver = start_driver()?;
        let lifetime = Lifetime::Borrowed { _keeper: keeper };
        let (handle, (device, is_new, has_ended, is_parted, users)) =
            (handle as usize, Default::default());
        let mut context =
            Self { driver, device, handle, lifetime, is_new, has_ended, is_parted, users };
        context.device = context
            // SAFETY: `out` passes a pointer to a `CUdevice`.
            .enter(|driver| out(|device| unsafe { driver.cuCtxGetDevice(device) }))
            .map_err(|code| Error::invalid(format_args!("the context is not usable: {code}")))?;
        Ok(context)
    }

    pub fn handle(&self) -> CUcontext {
        self.handle as CUcontext
    }

    /// Whether it is valid for as long as this value lives, whatever its creator does.
    pub fn is_kept(&self) -> bool {
        !matches!(self.lifetime, Lifetime::Borrowed { _keeper: None })
    }

    /// Waits for the calls that are using the context, and refuses all later ones.
    pub fn end(&self) {
        self.is_parted.store(true, SeqCst);
        self.has_ended.store(true, SeqCst);
        let mut backoff = Backoff::default();
        while self.users.load(SeqCst) > 0 {
            backoff.pause();
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(SeqCst)
    }

    pub fn is_parted(&self) -> bool {
        self.is_parted.load(SeqCst)
    }

    /// Finds out whether the program has reset a primary context, which keeps its handle.
    pub fn look_for_reset(&self) {
        let Lifetime::Retained { id: Some(first) } = self.lifetime else { return };
        // SAFETY: our count keeps the handle valid, and `out` passes a pointer to an id.
        let is_reset = match out(|id| unsafe { self.driver.cuCtxGetId(self.handle(), id) }) {
            Ok(id) => id != first,
            Err(code) => [Code::INVALID_CONTEXT, Code::CONTEXT_IS_DESTROYED].contains(&code),
        };
        if is_reset {
            self.has_ended.store(true, SeqCst);
        }
    }

    /// Runs `call`, which uses handles of this context, unless that has ended.
    pub fn unless_ended<T>(&self, call: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        self.users.fetch_add(1, SeqCst);
        let outcome = if self.has_ended() { Err(Code::CONTEXT_IS_DESTROYED) } else { call() };
        self.users.fetch_sub(1, SeqCst);
        outcome
    }

    #[cfg(feature = "cudarc")]
    pub fn keeper(&self) -> Option<&Keeper> {
        match &self.lifetime {
            Lifetime::Borrowed { _keeper: keeper } => keeper.as_ref(),
            Lifetime::Retained { .. } => None,
        }
    }

    pub fn attribute(&self, attribute: c_uint) -> Outcome<c_int> {
        // SAFETY: `out` passes a pointer to an `int`.
        out(|value| unsafe { self.driver.cuDeviceGetAttribute(value, attribute, self.device) })
    }

    pub fn memory_info(&self) -> Outcome<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to locals of the type that the call writes.
        self.enter(|driver| Code::check(unsafe { driver.cuMemGetInfo(&mut free, &mut total) }))?;
        // An integrated GPU shares the host's memory, and the driver counts the page cache as used.
        if self.attribute(sys::CU_DEVICE_ATTRIBUTE_INTEGRATED) == Ok(1) {
            free = available_host_memory().map_or(free, |available| available.min(total));
        }
        Ok(MemoryInfo { free, total })
    }

    /// Whether the thread has a green context of this device current, in place of this one.
    pub fn is_left_for_green(&self) -> Outcome<bool> {
        self.current().map(|(_, is_green)| is_green)
    }

    /// The thread's current context, and whether that is such a green one.
    fn current(&self) -> Outcome<(CUcontext, bool)> {
        // SAFETY: `out` passes a pointer to a `CUcontext`.
        let current = out(|current| unsafe { self.driver.cuCtxGetCurrent(current) })?;
        let is_other = current != self.handle() && !current.is_null();
        let is_green =
            if is_other { green::is_current(self.driver, self.device) } else { Some(false) };
        if let Some(is_green) = is_green.filter(|_| !HAS_SWITCHED.get()) {
            green::note(self.device, is_green);
        }
        Ok((current, is_green == Some(true)))
    }

    /// Runs `call` with this context current, then puts back the thread's own.
    ///
    /// The thread is in relaxed capture mode meanwhile. In the default mode, an event query here
    /// would ruin a capture that any other thread has under way.
    pub fn enter<T>(&self, call: impl FnOnce(&'static Driver) -> Outcome<T>) -> Outcome<T> {
        self.unless_ended(|| self.switch_for(call))
    }

    /// As [`enter`](Self::enter), for a call on chunks or addresses, which outlast the context.
    pub fn enter_if_alive(&self, call: impl Fn(&'static Driver) -> Outcome) -> Outcome {
        match self.enter(&call) {
            Err(Code::CONTEXT_IS_DESTROYED) if self.has_ended() => call(self.driver),
            outcome => outcome,
        }
    }

    fn switch_for<T>(&self, call: impl FnOnce(&'static Driver) -> Outcome<T>) -> Outcome<T> {
        let driver = self.driver;
        let is_current = self.current()?.0 == self.handle();
        if !is_current {
            // SAFETY: the context lives as long as `self`.
            Code::check(unsafe { driver.cuCtxPushCurrent(self.handle()) })?;
        }
        let mut mode = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is a valid mode, and is overwritten with another.
        let mut exchange =
            || Code::check(unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode) });
        let outcome = exchange().and_then(|()| {
            let had_switched = HAS_SWITCHED.replace(HAS_SWITCHED.get() || !is_current);
            let outcome = call(driver);
            HAS_SWITCHED.set(had_switched);
            // Neither this nor the pop may hide what `call` did, and both fail only at exit.
            let _ = exchange();
            outcome
        });
        if !is_current {
            // SAFETY: pops what was pushed above. The driver accepts a null result pointer.
            let _ = unsafe { driver.cuCtxPopCurrent(ptr::null_mut()) };
        }
        outcome
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if matches!(self.lifetime, Lifetime::Retained { .. }) {
            // SAFETY: gives back the count taken in `primary`. It fails only at exit.
            let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease(self.device) };
        }
    }
}
