//! Notices the driver allocations of other code in this process, even those that are freed again.
//!
//! Each takes the next buffer ID, so a look maps a chunk for a moment and reads the ID that it got.
//! `cuMemAlloc` would give an ID too, but it fails on a full card and its free waits for the GPU.

use std::ffi::c_uint;
use std::sync::Arc;

use crate::driver::cuda::{Cuda, out};
use crate::driver::{
    AddressRange, Backend, Call, ChunkHandle, Device, Outcome, Purpose, Undo, buffer_ids,
};
use crate::error::Result;
use crate::span::Span;

const CU_POINTER_ATTRIBUTE_BUFFER_ID: c_uint = 7;

pub(super) struct Allocations {
    device: Arc<Device>,
    /// One granule of host memory, which no statistic counts.
    chunk: ChunkHandle,
    range: AddressRange,
    /// The IDs that other code had taken at the last look.
    seen: Option<u64>,
}

impl Allocations {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let len = device.backend().granule();
        let range = AddressRange::reserve(device, len, len)?;
        let chunk = device.call(Call::Create, |backend| backend.create(len, Purpose::Overflow))?;
        Ok(Self { device: Arc::clone(device), chunk, range, seen: None })
    }

    /// Whether there were any since the last look.
    pub fn any_new(&mut self, cuda: &Cuda) -> Outcome<bool> {
        let taken = buffer_ids::taken_by_others(|| self.take_id(cuda))?;
        Ok(self.seen.replace(taken).is_some_and(|before| before != taken))
    }

    fn take_id(&self, cuda: &Cuda) -> Outcome<u64> {
        let Span { start, len } = self.range.span;
        // SAFETY: the chunk and the range are ours alone.
        unsafe { cuda.map(start, len, self.chunk) }?;
        let id = cuda.context.enter(|driver| {
            out(|id: *mut u64| {
                let (mut name, mut value) = (CU_POINTER_ATTRIBUTE_BUFFER_ID, id.cast());
                // SAFETY: both arrays have one entry, and this attribute has 64 bits.
                unsafe { driver.cuPointerGetAttributes(1, &mut name, &mut value, start as u64) }
            })
        });
        // SAFETY: it was mapped above, and no work has its address.
        unsafe { cuda.unmap(start, len) }.and(id)
    }
}

impl Drop for Allocations {
    fn drop(&mut self) {
        // SAFETY: this is the chunk's one owner.
        unsafe { self.device.undo(Undo::Release(self.chunk, 0)) }
    }
}
