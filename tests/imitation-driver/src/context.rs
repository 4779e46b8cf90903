//! Contexts, and each thread's stack of current ones.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};

use vmpool_sys::{self as sys, CUdevice, CUresult};

use crate::backend::{Backend, Code, Outcome};
use crate::driver::{Context, ContextHandle, Driver, Out, check_device, require, serve};

/// A primary context's handle is this plus its device. Other handles start from `CREATED`.
const PRIMARY: ContextHandle = 0x1000;
const CREATED: ContextHandle = 0x2000;

fn primary(device: CUdevice) -> ContextHandle {
    PRIMARY + device as usize
}

impl Driver {
    /// Waits for the current context's streams, which ruins their captures.
    pub fn synchronize(&mut self) -> Outcome {
        let context = self.current()?;
        if self.streams.values().all(|stream| stream.context == context) {
            // Only this reaches the work that destroyed streams have left.
            let device = self.current_device()?;
            return self.card_of(device).synchronize();
        }
        self.streams_where(|stream| stream.context == context)
            .into_iter()
            .try_for_each(|stream| self.wait_for(stream))
    }

    fn start_context(&mut self, handle: ContextHandle, device: CUdevice) {
        let new = Context { default_streams: HashMap::new(), device, stack_limit: 1024 };
        self.contexts.entry(handle).or_insert(new);
    }

    /// Its streams, events and plain allocations go with it.
    fn end_context(&mut self, handle: ContextHandle) -> Outcome {
        self.contexts.remove(&handle);
        self.event_owners.retain(|_, owner| *owner != handle);
        self.streams_where(|stream| stream.context == handle)
            .into_iter()
            .try_for_each(|stream| self.destroy_stream(stream))?;
        self.free_all_of(handle)
    }

    fn push(&mut self, handle: ContextHandle) -> Outcome {
        self.context(handle)?;
        self.thread().contexts.push(handle);
        Ok(())
    }

    fn stack_limit(&mut self, limit: c_uint) -> Outcome<&mut usize> {
        require(limit == sys::CU_LIMIT_STACK_SIZE, Code::NOT_SUPPORTED)?;
        let current = self.current()?;
        Ok(&mut self.context(current)?.stack_limit)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<ContextHandle>, device: CUdevice) -> CUresult {
    serve(|driver| {
        check_device(device)?;
        *driver.primary_users.entry(device).or_default() += 1;
        driver.start_context(primary(device), device);
        context.set(primary(device))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) -> CUresult {
    serve(|driver| {
        check_device(device)?;
        let users = driver.primary_users.entry(device).or_default();
        *users = users.checked_sub(1).ok_or(Code::INVALID_CONTEXT)?;
        if *users == 0 { driver.end_context(primary(device)) } else { Ok(()) }
    })
}

/// The context is inactive until it is retained again.
#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxReset_v2(device: CUdevice) -> CUresult {
    serve(|driver| check_device(device).and_then(|()| driver.end_context(primary(device))))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxGetState(
    device: CUdevice,
    flags: Out<c_uint>,
    is_active: Out<c_int>,
) -> CUresult {
    serve(|driver| {
        check_device(device)?;
        flags.set(0).and(is_active.set(driver.context(primary(device)).is_ok().into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: Out<ContextHandle>, _: c_uint, device: CUdevice) -> CUresult {
    serve(|driver| {
        check_device(device)?;
        let handle = CREATED + driver.fresh_number();
        driver.start_context(handle, device);
        driver.push(handle)?;
        context.set(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v4(
    context: Out<ContextHandle>,
    _parameters: *const c_void,
    flags: c_uint,
    device: CUdevice,
) -> CUresult {
    cuCtxCreate_v2(context, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: ContextHandle) -> CUresult {
    destroy(context)
}

fn destroy(context: ContextHandle) -> CUresult {
    serve(|driver| {
        require(context >= CREATED, Code::INVALID_CONTEXT)?;
        driver.context(context)?;
        driver.thread().contexts.pop_if(|current| *current == context);
        driver.end_context(context)
    })
}

/// There is no `cuCtxAttach`, so every count is the last.
#[unsafe(no_mangle)]
extern "C" fn cuCtxDetach(context: ContextHandle) -> CUresult {
    destroy(context)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<ContextHandle>) -> CUresult {
    serve(|driver| context.set(driver.thread().contexts.last().copied().unwrap_or(0)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: ContextHandle) -> CUresult {
    serve(|driver| {
        driver.thread().contexts.pop();
        if context == 0 { Ok(()) } else { driver.push(context) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: ContextHandle) -> CUresult {
    serve(|driver| driver.push(context))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<ContextHandle>) -> CUresult {
    serve(|driver| {
        context.set_if_wanted(driver.thread().contexts.pop().ok_or(Code::INVALID_CONTEXT)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<CUdevice>) -> CUresult {
    serve(|driver| device.set(driver.current_device()?))
}

/// It opens no mapping, and plain allocations are open to every device from the start.
#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(owner: ContextHandle, flags: c_uint) -> CUresult {
    serve(|driver| {
        require(flags == 0, Code::INVALID_VALUE)?;
        require(driver.context(owner)?.device != driver.current_device()?, Code::INVALID_CONTEXT)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetLimit(value: Out<usize>, limit: c_uint) -> CUresult {
    serve(|driver| value.set(*driver.stack_limit(limit)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetLimit(limit: c_uint, value: usize) -> CUresult {
    serve(|driver| driver.stack_limit(limit).map(|limit| *limit = value))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> CUresult {
    crate::inspect::begin_wait();
    serve(Driver::synchronize)
}
