//! What passes between cards. They all have links to each other, unless `IMITATION_UNLINKED` is set.
//!
//! The rules for copies are those in PyTorch's `CUDACachingAllocator.h`. A plain copy needs mapped
//! memory to be open to its stream's card. The peer form does not, but cannot be captured.

use std::env;
use std::ptr::null_mut;
use std::sync::LazyLock;

use vmpool_sys::{CUdevice, CUstream};

use crate::backend::{Address, Code, Outcome, StreamHandle};
use crate::driver::{ContextHandle, Driver, export, require};

pub fn are_linked(device: CUdevice, peer: CUdevice) -> bool {
    static UNLINKED: LazyLock<bool> = LazyLock::new(|| env::var_os("IMITATION_UNLINKED").is_some());
    device != peer && !*UNLINKED
}

impl Driver {
    /// Refuses memory that another card can reach, and that of `stream` cannot.
    pub fn refuse_closed(&self, stream: StreamHandle, address: Address) -> Outcome {
        let device = self.streams[&stream].device.unsigned_abs();
        let is_open = self.card.lock().space.reach(address, 1, device).is_ok();
        require(is_open || !self.knows(address), Code::INVALID_VALUE)
    }

    fn reach(&mut self, address: Address, len: usize, from: ContextHandle) -> Outcome<*mut u8> {
        let device = self.context(from)?.device.unsigned_abs();
        self.card.lock().space.reach(address, len, device).or(Err(Code::INVALID_VALUE))
    }
}

export!(
    fn cuMemcpyPeer(
        &mut self,
        to: Address,
        to_context: ContextHandle,
        from: Address,
        from_context: ContextHandle,
        len: usize,
    ) -> Outcome {
        // SAFETY: passed on to the caller.
        unsafe { self.cuMemcpyPeerAsync(to, to_context, from, from_context, len, null_mut()) }
    }

    /// It waits for the stream and copies at once, since a queued task is of one card.
    fn cuMemcpyPeerAsync(
        &mut self,
        to: Address,
        to_context: ContextHandle,
        from: Address,
        from_context: ContextHandle,
        len: usize,
        stream: CUstream,
    ) -> Outcome {
        let stream = self.working_stream(stream)?;
        self.wait_for(stream)?; // This fails in a capture, and ruins it.
        let (to, from) = (self.reach(to, len, to_context)?, self.reach(from, len, from_context)?);
        // SAFETY: both ranges are mapped, and no other call runs meanwhile.
        unsafe { to.copy_from(from, len) };
        Ok(())
    }
);
