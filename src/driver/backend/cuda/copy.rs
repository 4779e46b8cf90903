//! A kernel for large copies within one device.
//!
//! The driver's own copy walks the chunks of both ranges on the host before it starts, which is
//! slow when they are single granules. A kernel sees only addresses.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{self, null_mut};
use std::sync::{Mutex, OnceLock};

use vmpool_sys::{self as sys, CUcontext, CUfunction, CUkernel, Driver};

use super::super::{Address, Code, Outcome, StreamHandle};
use super::context::{Context, out};
use crate::sync::Unpoisoned;
use crate::tuning::MIN_KERNEL_COPY;

const PTX: &str = concat!(include_str!("copy.ptx"), "\0");
/// The bytes that one thread copies.
const WIDTH: usize = 16;
const THREADS_PER_BLOCK: c_uint = 256;
const MAX_BLOCKS: usize = i32::MAX as usize;

/// The contexts that have the kernel, by ids that the driver never uses again.
static LOADED: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// The kernel in one context: a `CUfunction`, kept as a number because any thread may use it.
#[derive(Clone, Copy)]
pub(super) struct CopyKernel(usize);

impl CopyKernel {
    /// Whether [`load`](Self::load) has no kernel to wait for.
    pub fn loads_at_once(context: &Context) -> bool {
        context.is_new || id_of(context).is_ok_and(|id| LOADED.lock().unpoisoned().contains(&id))
    }

    /// Loads the kernel into `context`, unless it is there already.
    ///
    /// Loading waits for the context's running kernels, and holds up other threads' calls meanwhile.
    /// So it must never be left to a copy, whose caller may be what those kernels wait for.
    pub fn load(context: &Context) -> Outcome<Self> {
        let function = context.enter(|driver| {
            let kernel = kernel_of_the_process(driver)?;
            // SAFETY: the kernel is never unloaded, and `out` passes a pointer to a handle.
            out(|function| unsafe { driver.cuKernelGetFunction(function, kernel) })
        })?;
        let (id, mut loaded) = (id_of(context).ok(), LOADED.lock().unpoisoned());
        let new = id.filter(|id| !loaded.contains(id));
        loaded.extend(new);
        Ok(Self(function as usize))
    }

    /// Queues the copy if the kernel suits it, and says whether it did. A default stream is that of
    /// the thread's current context.
    ///
    /// # Safety
    /// The kernel was loaded into `context`, and `stream` is live. Both ranges are the caller's to
    /// use until the stream has done the copy.
    pub unsafe fn try_copy(
        self,
        context: &Context,
        to: Address,
        from: Address,
        len: usize,
        stream: StreamHandle,
    ) -> bool {
        let Some(blocks) = blocks_for(to, from, len) else { return false };
        // SAFETY: the stream is live, and `out` passes a pointer to a `CUcontext`.
        let owner = out(|owner| unsafe { context.driver.cuStreamGetCtx(stream.as_raw(), owner) });
        if owner != Ok(context.handle()) || !is_local(context, to) || !is_local(context, from) {
            return false;
        }
        let mut values = [to, from, len];
        let mut arguments = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (function, threads) = (self.0 as CUfunction, THREADS_PER_BLOCK);
        let (stream, arguments, extra) = (stream.as_raw(), arguments.as_mut_ptr(), null_mut());
        let launch = |driver: &Driver| {
            // SAFETY: the kernel takes these three 64-bit values, and stays inside the two ranges.
            Code::check(unsafe {
                driver.cuLaunchKernel(
                    function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra,
                )
            })
        };
        context.enter(launch).is_ok()
    }
}

fn id_of(context: &Context) -> Outcome<u64> {
    // SAFETY: the context is live, and `out` passes a pointer to an id.
    out(|id| unsafe { context.driver.cuCtxGetId(context.handle(), id) })
}

/// The kernel apart from any context. It is never unloaded, since a graph that has captured a copy
/// can outlive every pool.
fn kernel_of_the_process(driver: &Driver) -> Outcome<CUkernel> {
    static KERNEL: OnceLock<usize> = OnceLock::new();
    if let Some(&kernel) = KERNEL.get() {
        return Ok(kernel as CUkernel);
    }
    // Loaded outside the cell: the driver opens its compiler, which takes the system loader's lock.
    let (code, name) = (PTX.as_ptr().cast(), c"vmpool_copy".as_ptr());
    let (options, values) = (null_mut(), null_mut());
    // SAFETY: the code is static and ends in a NUL, and both lists of options are empty.
    let library = out(|library| unsafe {
        driver.cuLibraryLoadData(library, code, options, values, 0, options, values, 0)
    })?;
    // SAFETY: the library is loaded, and the name ends in a NUL.
    let kernel = out(|kernel| unsafe { driver.cuLibraryGetKernel(kernel, library, name) })?;
    Ok(*KERNEL.get_or_init(|| kernel as usize) as CUkernel)
}

/// The size of the grid, unless the length or the alignment of the copy rules the kernel out.
fn blocks_for(to: Address, from: Address, len: usize) -> Option<c_uint> {
    let distance = to.abs_diff(from);
    let blocks = len.div_ceil(WIDTH * THREADS_PER_BLOCK as usize);
    let suits = (MIN_KERNEL_COPY..=distance).contains(&len) && distance.is_multiple_of(WIDTH);
    (suits && blocks <= MAX_BLOCKS).then_some(blocks as c_uint)
}

/// Whether `address` is in the memory of the context's own card, where its kernels may go. The
/// driver knows better ways to copy host, managed and peer memory.
fn is_local(context: &Context, address: Address) -> bool {
    let (mut kind, mut is_managed): (c_uint, c_uint) = (0, 0);
    let (mut device, mut owner): (c_int, CUcontext) = (-1, null_mut());
    let mut names = [
        sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        sys::CU_POINTER_ATTRIBUTE_IS_MANAGED,
        sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        sys::CU_POINTER_ATTRIBUTE_CONTEXT,
    ];
    let mut values: [*mut c_void; 4] = [
        (&raw mut kind).cast(),
        (&raw mut is_managed).cast(),
        (&raw mut device).cast(),
        (&raw mut owner).cast(),
    ];
    let (names, values) = (names.as_mut_ptr(), values.as_mut_ptr());
    let asked = context.enter(|driver| {
        // SAFETY: each of the four values is a local of its attribute's type.
        Code::check(unsafe { driver.cuPointerGetAttributes(4, names, values, address as u64) })
    });
    // Mapped memory belongs to no context.
    asked.is_ok()
        && (kind, is_managed, device) == (sys::CU_MEMORYTYPE_DEVICE, 0, context.device)
        && (owner.is_null() || owner == context.handle())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAR: Address = 1 << 46;

    #[test]
    fn the_grid_covers_any_length_or_is_refused() {
        assert_eq!(blocks_for(FAR, 0, MIN_KERNEL_COPY + 1), Some(4097));
        assert_eq!(blocks_for(0, FAR, WIDTH << 33), Some(1 << 25));
        assert_eq!(blocks_for(0, FAR, 1 << 43), None);
    }

    #[test]
    fn short_overlapping_and_differently_aligned_copies_are_left_to_the_driver() {
        assert_eq!(blocks_for(MIN_KERNEL_COPY + 3, 3, MIN_KERNEL_COPY), Some(4096));
        assert_eq!(blocks_for(FAR, 0, MIN_KERNEL_COPY - 1), None);
        assert_eq!(blocks_for(MIN_KERNEL_COPY, 0, MIN_KERNEL_COPY + 1), None);
        assert_eq!(blocks_for(FAR + 8, 0, MIN_KERNEL_COPY), None);
    }
}
