//! Copies and fills. Pageable memory is read or written before a call returns, and any other later.

use std::ffi::{c_uint, c_void};
use std::slice;

use vmpool_sys::{CUdevice, CUresult, CUstream};

use crate::backend::host::Task;
use crate::backend::{Address, Backend, Code, Outcome, Pattern};
use crate::driver::{require, serve};

/// The cudarc bridge fails a copy by giving it a null address.
fn refuse_null(to: Address, from: Address, len: usize) -> Outcome {
    require(len == 0 || (to != 0 && from != 0), Code::INVALID_VALUE)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: Address,
    from: *const u8,
    len: usize,
    stream: CUstream,
) -> CUresult {
    serve(|driver| {
        let stream = driver.working_stream(stream)?;
        refuse_null(to, from.addr(), len)?;
        if driver.knows(from.addr()) {
            return driver.submit(stream, Task::Copy { to, from: from.addr(), len });
        }
        // SAFETY: the caller has `len` bytes at `from`, and answers for the range at `to`.
        unsafe { driver.card_for(stream).upload(to, slice::from_raw_parts(from, len), stream) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    to: *mut u8,
    from: Address,
    len: usize,
    stream: CUstream,
) -> CUresult {
    serve(|driver| {
        let stream = driver.working_stream(stream)?;
        refuse_null(to.addr(), from, len)?;
        if driver.knows(to.addr()) {
            return driver.submit(stream, Task::Copy { to: to.addr(), from, len });
        }
        // SAFETY: the caller has `len` bytes at `to`, and answers for the range at `from`.
        unsafe {
            driver.card_for(stream).download(slice::from_raw_parts_mut(to, len), from, stream)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(
    to: Address,
    from: Address,
    len: usize,
    stream: CUstream,
) -> CUresult {
    serve(|driver| {
        let stream = driver.working_stream(stream)?;
        refuse_null(to, from, len)?;
        driver.submit(stream, Task::Copy { to, from, len })
    })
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

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy2DAsync_v2(copy: &Rectangle, stream: CUstream) -> CUresult {
    let Rectangle { from, to, width, rows } = copy;
    serve(|driver| {
        require(from.is_on_card() && to.is_on_card(), Code::NOT_SUPPORTED)?;
        let stream = driver.working_stream(stream)?;
        (0..*rows)
            .map(|row| Task::Copy { to: to.row(row), from: from.row(row), len: *width })
            .try_for_each(|task| driver.submit(stream, task))
    })
}

fn fill(to: Address, count: usize, size: usize, with: Pattern, stream: CUstream) -> CUresult {
    serve(|driver| {
        let (stream, len) = (driver.working_stream(stream)?, count * size);
        require(to.is_multiple_of(size), Code::INVALID_VALUE)?;
        driver.card.lock().space.check_fill(to, len)?;
        driver.submit(stream, Task::Fill { to, len, with })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: Address, value: u8, count: usize, on: CUstream) -> CUresult {
    fill(to, count, 1, Pattern::U8(value), on)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD16Async(to: Address, value: u16, count: usize, on: CUstream) -> CUresult {
    fill(to, count, 2, Pattern::U16(value), on)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32Async(to: Address, value: u32, count: usize, on: CUstream) -> CUresult {
    fill(to, count, 4, Pattern::U32(value), on)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPrefetchAsync(at: Address, len: usize, _: CUdevice, on: CUstream) -> CUresult {
    serve(|driver| {
        driver.working_stream(on)?;
        driver.card.lock().space.reach(at, len, 0).map(drop)
    })
}
