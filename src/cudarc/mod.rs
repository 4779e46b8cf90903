//! A pool on cudarc's context and streams, and its memory as an argument of cudarc's calls.
//!
//! cudarc sees the memory only through its traits. A `CudaSlice` would hand the address to the
//! driver's free when dropped, so none is ever built.

mod launch;
mod lend;
mod queue;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, HostSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};

pub use self::launch::Launch;
use self::queue::{Queue, cudarc_stream};
use crate::alloc::Stream;
use crate::buffer::{DeviceBuffer, DeviceSlice, DeviceSliceMut, HostBuffer};
use crate::error::{Error, Result};
use crate::pool::{Pool, PoolBuilder};
use crate::sync::Unpoisoned;
use crate::vec::DeviceVec;

impl PoolBuilder {
    /// Uses cudarc's context in place of a [`device`](Self::device), and keeps it alive.
    ///
    /// cudarc's `DeviceSlice::stream` gives the stream that was adopted, or else this context's
    /// default stream. For a pool made without this call, it opens the device's primary context for
    /// the rest of the process, and panics if there is no GPU.
    ///
    /// That `DeviceSlice` is a trait, and [`vmpool::DeviceSlice`](crate::DeviceSlice) is a type.
    /// Rename one if a file imports both.
    ///
    /// ```no_run
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let context = cudarc::driver::CudaContext::new(0)?;
    /// let cuda = context.new_stream()?;
    /// let pool = vmpool::Pool::builder().cudarc_context(&context).build()?;
    /// let stream = pool.adopt_cudarc_stream(&cuda)?;
    ///
    /// let mut values = vmpool::DeviceVec::from_slice(&stream, &[1, 2])?;
    /// values.push(3)?;
    /// assert_eq!(cuda.clone_dtoh(&values)?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    pub fn cudarc_context(self, context: &Arc<CudaContext>) -> Self {
        // The default stream owns its context, and is what `cudarc_stream` needs later.
        self.kept_context(context.cu_ctx().cast(), Box::new(context.default_stream()))
    }
}

impl Pool {
    /// Allocates on cudarc's stream, and keeps it alive. It must be of the pool's context. A per-thread
    /// stream is that of the calling thread. Adopting it again gives the same [`Stream`].
    ///
    /// While the result or any of its buffers lives, cudarc's calls on this stream are ordered on
    /// the GPU with all other use of the pool's memory. On a stream that is not adopted they are
    /// ordered too, but by making the host wait.
    pub fn adopt_cudarc_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        if !Queue::of(stream).shares_context_with(self.stream()) {
            return Err(Error::invalid("this cudarc stream is not of the pool's context"));
        }
        // SAFETY: the stream lives as long as its `Arc`.
        unsafe { self.adopt(stream.cu_stream().cast(), Some(Box::new(Arc::clone(stream)))) }
    }
}

/// For a pool that was made without cudarc. Like the CUDA runtime, it never lets the context go.
fn primary_default_stream(stream: &Stream) -> &'static Arc<CudaStream> {
    static OPENED: Mutex<BTreeMap<u32, &Arc<CudaStream>>> = Mutex::new(BTreeMap::new());
    let device = stream.state().raw.device.backend().ordinal();
    OPENED.lock().unpoisoned().entry(device).or_insert_with(|| {
        // The trait leaves no way to fail, and a caller who has a cudarc stream has a GPU.
        let context = CudaContext::new(device as usize).expect("cudarc needs a GPU");
        Box::leak(Box::new(context.default_stream()))
    })
}

/// cudarc takes a plain slice for pageable memory, and does not wait for a copy of it.
impl<T: Pod> HostSlice<T> for HostBuffer<T> {
    fn len(&self) -> usize {
        self.len()
    }

    unsafe fn stream_synced_slice<'a>(&'a self, on: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        lend::to_copy(self.as_slice(), on)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        on: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        lend::to_copy(self.as_mut_slice(), on)
    }
}

macro_rules! readable {
    ($($type:ty),*) => {$(
        impl<T: Pod> cudarc::driver::DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                self.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                let stream = self.stream();
                cudarc_stream(stream).unwrap_or_else(|| primary_default_stream(stream))
            }
        }

        impl<T: Pod> DevicePtr<T> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                lend::to_call(self.as_slice().view(), stream)
            }
        }

        // SAFETY: it pushes one device address, which is borrowed for as long as the launch.
        unsafe impl<'a, 'b: 'a, T: Pod> PushKernelArg<&'b $type> for LaunchArgs<'a> {
            fn arg(&mut self, memory: &'b $type) -> &mut Self {
                let is_lent = lend::to_launch(memory.as_slice().view(), self);
                self.arg(if is_lent { memory.address_field() } else { &0 })
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        impl<T: Pod> DevicePtrMut<T> for $type {
            fn device_ptr_mut<'a>(
                &'a mut self,
                stream: &'a CudaStream,
            ) -> (CUdeviceptr, SyncOnDrop<'a>) {
                lend::to_call(self.as_mut_slice().view(), stream)
            }
        }

        // SAFETY: as for a shared borrow.
        unsafe impl<'a, 'b: 'a, T: Pod> PushKernelArg<&'b mut $type> for LaunchArgs<'a> {
            fn arg(&mut self, memory: &'b mut $type) -> &mut Self {
                let is_lent = lend::to_launch(memory.as_mut_slice().view(), self);
                self.arg(if is_lent { memory.address_field() } else { &0 })
            }
        }
    )*};
}

readable!(DeviceBuffer<T>, DeviceVec<T>, DeviceSlice<'_, T>, DeviceSliceMut<'_, T>);
writable!(DeviceBuffer<T>, DeviceVec<T>, DeviceSliceMut<'_, T>);
