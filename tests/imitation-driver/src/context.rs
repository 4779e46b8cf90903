//! Contexts, and each thread's stack of current ones.

use std::ffi::{c_int, c_uint, c_void};

use vmpool_sys::{self as sys, CUdevice, CUresult};

use crate::backend::{Backend, Code, Outcome, StreamHandle};
use crate::driver::{Context, ContextHandle, Driver, Out, check_device, export, require, serve};
use crate::peers::are_linked;

/// A primary context's handle is this plus its device. Other handles start from `CREATED`.
const PRIMARY: ContextHandle = 0x1000;
const CREATED: ContextHandle = 0x2000;

pub fn primary(device: CUdevice) -> ContextHandle {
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
        self.streams_within(context).into_iter().try_for_each(|stream| self.wait_for(stream))
    }

    /// A context's streams, with those of its green contexts.
    pub fn streams_within(&self, context: ContextHandle) -> Vec<StreamHandle> {
        let parent = |handle| self.contexts.get(&handle).and_then(|it| it.parent);
        self.streams_where(|it| it.context == context || parent(it.context) == Some(context))
    }

    fn start_context(&mut self, handle: ContextHandle, device: CUdevice) {
        let ((default_streams, parent, kernels), id) =
            (Default::default(), self.fresh_number() as u64);
        let new = Context { default_streams, device, stack_limit: 1024, id, parent, kernels };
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

    /// The new context becomes current.
    pub fn create_context(&mut self, device: CUdevice) -> Outcome<ContextHandle> {
        check_device(device)?;
        let handle = CREATED + self.fresh_number();
        self.start_context(handle, device);
        self.push(handle).map(|()| handle)
    }

    fn destroy_context(&mut self, handle: ContextHandle) -> Outcome {
        require(handle >= CREATED, Code::INVALID_CONTEXT)?;
        self.context(handle)?;
        self.thread().contexts.pop_if(|current| *current == handle);
        self.end_context(handle)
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
extern "C" fn cuCtxSynchronize() -> CUresult {
    crate::inspect::begin_wait();
    serve(Driver::synchronize)
}

export!(
    fn cuDevicePrimaryCtxRetain(
        &mut self,
        context: Out<ContextHandle>,
        device: CUdevice,
    ) -> Outcome {
        check_device(device)?;
        *self.primary_users.entry(device).or_default() += 1;
        self.start_context(primary(device), device);
        context.set(primary(device))
    }

    fn cuDevicePrimaryCtxRelease_v2(&mut self, device: CUdevice) -> Outcome {
        check_device(device)?;
        let users = self.primary_users.entry(device).or_default();
        *users = users.checked_sub(1).ok_or(Code::INVALID_CONTEXT)?;
        if *users == 0 { self.end_context(primary(device)) } else { Ok(()) }
    }

    /// The context is inactive until it is retained again.
    fn cuDevicePrimaryCtxReset_v2(&mut self, device: CUdevice) -> Outcome {
        check_device(device).and_then(|()| self.end_context(primary(device)))
    }

    fn cuDevicePrimaryCtxGetState(
        &mut self,
        device: CUdevice,
        flags: Out<c_uint>,
        is_active: Out<c_int>,
    ) -> Outcome {
        check_device(device)?;
        flags.set(0).and(is_active.set(self.context(primary(device)).is_ok().into()))
    }

    fn cuCtxCreate_v2(
        &mut self,
        context: Out<ContextHandle>,
        _flags: c_uint,
        device: CUdevice,
    ) -> Outcome {
        context.set(self.create_context(device)?)
    }

    fn cuCtxCreate_v4(
        &mut self,
        context: Out<ContextHandle>,
        _parameters: *const c_void,
        _flags: c_uint,
        device: CUdevice,
    ) -> Outcome {
        context.set(self.create_context(device)?)
    }

    fn cuCtxDestroy_v2(&mut self, context: ContextHandle) -> Outcome {
        self.destroy_context(context)
    }

    /// There is no `cuCtxAttach`, so every count is the last.
    fn cuCtxDetach(&mut self, context: ContextHandle) -> Outcome {
        self.destroy_context(context)
    }

    fn cuCtxGetCurrent(&mut self, context: Out<ContextHandle>) -> Outcome {
        context.set(self.thread().contexts.last().copied().unwrap_or(0))
    }

    fn cuCtxSetCurrent(&mut self, context: ContextHandle) -> Outcome {
        self.thread().contexts.pop();
        if context == 0 { Ok(()) } else { self.push(context) }
    }

    fn cuCtxPushCurrent_v2(&mut self, context: ContextHandle) -> Outcome {
        self.push(context)
    }

    fn cuCtxPopCurrent_v2(&mut self, context: Out<ContextHandle>) -> Outcome {
        context.set_if_wanted(self.thread().contexts.pop().ok_or(Code::INVALID_CONTEXT)?);
        Ok(())
    }

    fn cuCtxGetId(&mut self, context: ContextHandle, id: Out<u64>) -> Outcome {
        id.set(self.context(context)?.id)
    }

    fn cuCtxGetDevice(&mut self, device: Out<CUdevice>) -> Outcome {
        device.set(self.current_device()?)
    }

    /// It opens no mapping, and plain allocations are open to every device from the start.
    fn cuCtxEnablePeerAccess(&mut self, owner: ContextHandle, flags: c_uint) -> Outcome {
        require(flags == 0, Code::INVALID_VALUE)?;
        let (owner, user) = (self.context(owner)?.device, self.current_device()?);
        require(owner != user, Code::INVALID_CONTEXT)?;
        require(are_linked(user, owner), Code::NOT_SUPPORTED)
    }

    fn cuCtxGetLimit(&mut self, value: Out<usize>, limit: c_uint) -> Outcome {
        value.set(*self.stack_limit(limit)?)
    }

    fn cuCtxSetLimit(&mut self, limit: c_uint, value: usize) -> Outcome {
        self.stack_limit(limit).map(|limit| *limit = value)
    }
);
