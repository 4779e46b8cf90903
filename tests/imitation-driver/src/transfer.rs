//! Copies and fills. Pageable memory is read or written before a call returns, and any other later.

use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;
use std::slice;

use vmpool_sys::{CUdevice, CUstream};

use crate::backend::host::Task;
use crate::backend::{Address, Backend, Code, Outcome, Pattern};
use crate::driver::{Driver, export, require};

impl Driver {
    /// The driver knows the size of its own allocations only.
    fn refuse_overrun(&self, at: Address, len: usize) -> Outcome {
        let fits = self.allocation_around(at).is_none_or(|(start, it)| len <= start + it.len - at);
        require(fits, Code::INVALID_VALUE)
    }

    fn fill(
        &mut self,
        to: Address,
        count: usize,
        size: usize,
        with: Pattern,
        on: CUstream,
    ) -> Outcome {
        let (stream, len) = (self.working_stream(on)?, count * size);
        require(to.is_multiple_of(size), Code::INVALID_VALUE)?;
        self.refuse_overrun(to, len)?;
        self.card.lock().space.check_fill(to, len)?;
        self.submit(stream, Task::Fill { to, len, with })
    }
}

/// The cudarc bridge fails a copy by giving it a null address.
fn refuse_null(to: Address, from: Address, len: usize) -> Outcome {
    require(len == 0 || (to != 0 && from != 0), Code::INVALID_VALUE)
}

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rectangle {
    from: Side,
    to: Side,
    width: usize,
    rows: usize,
}

#[repr(C)]
struct Side {
    x: usize,
    y: usize,
    _memory_type: c_uint,
    host: *const c_void,
    device: Address,
    array: *const c_void,
    pitch: usize,
}

impl Side {
    fn is_on_card(&self) -> bool {
        self.host.is_null() && self.array.is_null()
    }

    fn row(&self, row: usize) -> Address {
        self.device + (self.y + row) * self.pitch + self.x
    }
}

export!(
    fn cuMemcpyHtoDAsync_v2(
        &mut self,
        to: Address,
        from: *const u8,
        len: usize,
        stream: CUstream,
    ) -> Outcome {
        let stream = self.working_stream(stream)?;
        refuse_null(to, from.addr(), len).and(self.refuse_overrun(to, len))?;
        if self.knows(from.addr()) {
            return self.submit(stream, Task::Copy { to, from: from.addr(), len });
        }
        // SAFETY: the caller has `len` bytes at `from`, and answers for the range at `to`.
        unsafe { self.card_for(stream).upload(to, slice::from_raw_parts(from, len), stream) }
    }

    fn cuMemcpyDtoHAsync_v2(
        &mut self,
        to: *mut u8,
        from: Address,
        len: usize,
        stream: CUstream,
    ) -> Outcome {
        let stream = self.working_stream(stream)?;
        refuse_null(to.addr(), from, len).and(self.refuse_overrun(from, len))?;
        if self.knows(to.addr()) {
            return self.submit(stream, Task::Copy { to: to.addr(), from, len });
        }
        // SAFETY: the caller has `len` bytes at `to`, and answers for the range at `from`.
        unsafe { self.card_for(stream).download(slice::from_raw_parts_mut(to, len), from, stream) }
    }

    fn cuMemcpyDtoDAsync_v2(
        &mut self,
        to: Address,
        from: Address,
        len: usize,
        stream: CUstream,
    ) -> Outcome {
        let stream = self.working_stream(stream)?;
        refuse_null(to, from, len)?;
        self.refuse_overrun(to, len).and(self.refuse_overrun(from, len))?;
        self.refuse_closed(stream, to).and(self.refuse_closed(stream, from))?;
        self.submit(stream, Task::Copy { to, from, len })
    }

    /// Like every copy within a card, it does not wait.
    fn cuMemcpyDtoD_v2(&mut self, to: Address, from: Address, len: usize) -> Outcome {
        // SAFETY: passed on to the caller.
        unsafe { self.cuMemcpyDtoDAsync_v2(to, from, len, null_mut()) }
    }

    /// Nor does a fill.
    fn cuMemsetD8_v2(&mut self, to: Address, value: u8, count: usize) -> Outcome {
        self.fill(to, count, 1, Pattern::U8(value), null_mut())
    }

    fn cuMemcpy2DAsync_v2(&mut self, copy: &Rectangle, stream: CUstream) -> Outcome {
        let Rectangle { from, to, width, rows } = copy;
        require(from.is_on_card() && to.is_on_card(), Code::NOT_SUPPORTED)?;
        let stream = self.working_stream(stream)?;
        (0..*rows)
            .map(|row| Task::Copy { to: to.row(row), from: from.row(row), len: *width })
            .try_for_each(|task| self.submit(stream, task))
    }

    fn cuMemsetD8Async(&mut self, to: Address, value: u8, count: usize, on: CUstream) -> Outcome {
        self.fill(to, count, 1, Pattern::U8(value), on)
    }

    fn cuMemsetD16Async(&mut self, to: Address, value: u16, count: usize, on: CUstream) -> Outcome {
        self.fill(to, count, 2, Pattern::U16(value), on)
    }

    fn cuMemsetD32Async(&mut self, to: Address, value: u32, count: usize, on: CUstream) -> Outcome {
        self.fill(to, count, 4, Pattern::U32(value), on)
    }

    fn cuMemPrefetchAsync(
        &mut self,
        at: Address,
        len: usize,
        _device: CUdevice,
        on: CUstream,
    ) -> Outcome {
        self.working_stream(on)?;
        self.card.lock().space.reach(at, len, 0).map(drop)
    }
);
