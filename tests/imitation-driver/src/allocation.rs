//! The driver's own allocations: plain, pitched, managed and stream-ordered.
//!
//! Each takes whole granules, at once. A stream-ordered free waits for its stream on the host.

use std::ffi::{c_uint, c_void};

use vmpool_sys::{CU_STREAM_PER_THREAD, CUdevice, CUstream};

use crate::backend::{Address, Backend, Code, Outcome};
use crate::driver::{Allocation, ContextHandle, Driver, Out, export, require};

impl Driver {
    pub fn allocation_around(&self, address: Address) -> Option<(Address, &Allocation)> {
        let (&start, allocation) = self.allocations.range(..=address).next_back()?;
        (address - start < allocation.len).then_some((start, allocation))
    }

    pub fn free_all_of(&mut self, context: ContextHandle) -> Outcome {
        let owned = self.allocations.iter().filter(|(_, it)| it.context == Some(context));
        let owned: Vec<_> = owned.map(|(&start, _)| start).collect();
        owned.into_iter().try_for_each(|start| self.free(start))
    }

    fn allocate(&mut self, to: Out<Address>, device: CUdevice, new: Allocation) -> Outcome {
        require(to.is_wanted(), Code::INVALID_VALUE)?;
        self.card.lock().work.check()?;
        let len = new.len.checked_next_multiple_of(self.card.granule());
        let (card, len) = (self.card_of(device), len.ok_or(Code::OUT_OF_MEMORY)?);
        self.check_others_leave(&card, len)?;
        let start = card.allocate_managed(len)?;
        self.allocations.insert(start, new);
        to.set(start)
    }

    fn allocate_plain(&mut self, to: Out<Address>, len: usize) -> Outcome {
        let (context, device) = (Some(self.current()?), self.current_device()?);
        self.refuse_during_captures()?;
        self.allocate(to, device, Allocation { len, context })
    }

    fn allocate_ordered(&mut self, to: Out<Address>, len: usize, stream: CUstream) -> Outcome {
        let stream = self.stream(stream)?;
        if len == 0 {
            return to.set(0);
        }
        self.allocate(to, self.streams[&stream].device, Allocation { len, context: None })
    }

    /// In a capture it leaves the memory to the graph, for good.
    fn free_ordered(&mut self, address: Address, stream: CUstream) -> Outcome {
        let stream = self.stream(stream)?;
        if self.streams[&stream].capture.is_some() {
            return require(self.allocations.contains_key(&address), Code::INVALID_VALUE);
        }
        self.wait_for(stream)?;
        self.free(address)
    }

    fn free(&mut self, start: Address) -> Outcome {
        self.allocations.remove(&start).ok_or(Code::INVALID_VALUE)?;
        // SAFETY: it came from `allocate_managed`, and the caller gives it up.
        unsafe { self.card.free_managed(start) }
    }
}

fn or_per_thread(stream: CUstream) -> CUstream {
    if stream.is_null() { CU_STREAM_PER_THREAD } else { stream }
}

export!(
    fn cuMemAlloc_v2(&mut self, to: Out<Address>, len: usize) -> Outcome {
        self.allocate_plain(to, len)
    }

    fn cuMemAllocManaged(&mut self, to: Out<Address>, len: usize, _flags: c_uint) -> Outcome {
        self.allocate_plain(to, len)
    }

    fn cuMemAllocPitch_v2(
        &mut self,
        to: Out<Address>,
        pitch: Out<usize>,
        width: usize,
        rows: usize,
        element: c_uint,
    ) -> Outcome {
        require([4, 8, 16].contains(&element), Code::INVALID_VALUE)?;
        let width = width.checked_next_multiple_of(512).ok_or(Code::OUT_OF_MEMORY)?;
        pitch.set(width)?;
        self.allocate_plain(to, width.checked_mul(rows).ok_or(Code::OUT_OF_MEMORY)?)
    }

    /// Ordinary host memory, which no work on a stream can reach. It is never freed.
    fn cuMemHostAlloc(&mut self, to: Out<*mut c_void>, len: usize, _flags: c_uint) -> Outcome {
        to.set(vec![0_u128; len.div_ceil(16)].leak().as_mut_ptr().cast())
    }

    /// Copies go on treating the memory as pageable.
    fn cuMemHostRegister_v2(&mut self, start: Address, len: usize, _flags: c_uint) -> Outcome {
        require(start != 0 && len > 0, Code::INVALID_VALUE)
    }

    fn cuMemHostUnregister(&mut self, start: Address) -> Outcome {
        require(start != 0, Code::INVALID_VALUE)
    }

    /// Unlike unmapping, it waits for queued work.
    fn cuMemFree_v2(&mut self, address: Address) -> Outcome {
        self.refuse_during_captures()?;
        require(self.allocations.contains_key(&address), Code::INVALID_VALUE)?;
        self.streams_where(|stream| stream.capture.is_none())
            .into_iter()
            .try_for_each(|stream| self.wait_for(stream))?;
        self.free(address)
    }

    fn cuMemAllocAsync(&mut self, to: Out<Address>, len: usize, on: CUstream) -> Outcome {
        self.allocate_ordered(to, len, on)
    }

    fn cuMemAllocAsync_ptsz(&mut self, to: Out<Address>, len: usize, on: CUstream) -> Outcome {
        self.allocate_ordered(to, len, or_per_thread(on))
    }

    fn cuMemAllocFromPoolAsync(
        &mut self,
        to: Out<Address>,
        len: usize,
        _mempool: usize,
        on: CUstream,
    ) -> Outcome {
        self.allocate_ordered(to, len, on)
    }

    fn cuMemFreeAsync(&mut self, address: Address, on: CUstream) -> Outcome {
        self.free_ordered(address, on)
    }

    fn cuMemFreeAsync_ptsz(&mut self, address: Address, on: CUstream) -> Outcome {
        self.free_ordered(address, or_per_thread(on))
    }
);
