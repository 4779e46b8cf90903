//! The pool's copy kernel, for callers who have addresses and not buffers.

use std::ffi::c_void;

use super::handle::Pool;
use crate::driver::cuda::Cuda;
use crate::driver::{Address, StreamHandle};

impl Pool {
    /// Queues a copy of `len` bytes on a `CUstream` or `cudaStream_t` with the pool's
    /// [copy kernel](crate::PoolBuilder::copy_kernel), and returns `true`. If the kernel does not
    /// suit the copy, it queues nothing and returns `false`: use the driver's copy then.
    ///
    /// The memory need not be the pool's, and the pool does not note its use on `stream`. A default
    /// stream is that of the thread's current context. It never waits, and may be captured.
    ///
    /// # Safety
    /// `stream` is live, and both ranges may be used by work that is queued on it now.
    #[must_use]
    pub unsafe fn try_copy_raw(&self, to: u64, from: u64, len: usize, stream: *mut c_void) -> bool {
        let shared = self.shared();
        let cuda = shared.device.backend().downcast::<Cuda>().filter(|_| shared.born.is_current());
        let (to, from, stream) = (to as Address, from as Address, StreamHandle(stream as usize));
        // SAFETY: the caller's promise.
        cuda.is_some_and(|cuda| unsafe { cuda.try_copy(to, from, len, stream) })
    }
}
