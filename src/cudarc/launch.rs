//! A kernel launch whose stream the pool knows without having to find it out.
//!
//! [`Launch`] hands every argument to cudarc's builder, so it takes all that the builder does.
//! Rust allows no exception to that blanket rule for the pool's own types. So while an argument is
//! handed on, the stream waits in a thread-local, where the pool's types look for it.

use std::cell::Cell;
use std::fmt::Debug;
use std::ops::{Deref, DerefMut};
use std::ptr;

use cudarc::driver::{CudaFunction, CudaStream, LaunchArgs, PushKernelArg};

use super::queue::Queue;

/// cudarc's launch builder, made so that the pool's memory is a cheap argument.
///
/// It takes the same arguments as [`CudaStream::launch_builder`], and orders and borrows them in
/// the same way. But that builder hides its stream, which the pool must then read from its `Debug`
/// output for each buffer.
///
/// If a cudarc release changes that output, a launch through cudarc's builder is ordered as on a
/// stream that is not adopted: the host waits.
///
/// ```no_run
/// # use cudarc::driver::{CudaFunction, CudaStream, DriverError, LaunchConfig, PushKernelArg};
/// # fn run(cuda: &CudaStream, scale: &CudaFunction, mut values: vmpool::DeviceBuffer<f32>)
/// # -> Result<(), DriverError> {
/// let len = values.len() as u32;
/// let mut launch = vmpool::Launch::new(cuda, scale);
/// launch.arg(&mut values).arg(&len);
/// // SAFETY: these are the kernel's parameters.
/// unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }?;
/// # Ok(()) }
/// ```
///
/// An argument stays borrowed for as long as the launch is in use:
///
/// ```compile_fail,E0505
/// # use cudarc::driver::{CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
/// # fn run(cuda: &CudaStream, scale: &CudaFunction, mut values: vmpool::DeviceBuffer<f32>) {
/// let mut launch = vmpool::Launch::new(cuda, scale);
/// launch.arg(&mut values);
/// drop(values);
/// unsafe { launch.launch(LaunchConfig::for_num_elems(1)) };
/// # }
/// ```
#[derive(Debug)]
pub struct Launch<'a> {
    builder: LaunchArgs<'a>,
    /// The builder's, for as long as nobody has had the chance to replace the builder.
    queue: Option<Queue>,
}

impl<'a> Launch<'a> {
    /// Starts a launch of `kernel` on `stream`.
    #[inline]
    pub fn new(stream: &'a CudaStream, kernel: &'a CudaFunction) -> Self {
        Self { builder: stream.launch_builder(kernel), queue: Some(Queue::of(stream)) }
    }
}

// SAFETY: the builder's own implementation pushes the argument, and borrows it for `'a`.
unsafe impl<'a, A> PushKernelArg<A> for Launch<'a>
where
    LaunchArgs<'a>: PushKernelArg<A>,
{
    #[inline]
    fn arg(&mut self, argument: A) -> &mut Self {
        let _hint = Hint::give(&self.builder, self.queue);
        self.builder.arg(argument);
        self
    }
}

impl<'a> Deref for Launch<'a> {
    type Target = LaunchArgs<'a>;

    fn deref(&self) -> &Self::Target {
        &self.builder
    }
}

/// Gives `launch` and the builder's other methods. Add the arguments first: later ones cost as much
/// as with cudarc's builder alone.
impl DerefMut for Launch<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.queue = None;
        &mut self.builder
    }
}

/// The stream that `builder` will launch on, if it can be found out.
#[inline]
pub(super) fn queue_of(builder: &impl Debug) -> Option<Queue> {
    match HINT.get() {
        Some((address, queue)) if address == ptr::from_ref(builder).addr() => Some(queue),
        _ => Queue::from_debug_output(builder),
    }
}

thread_local! {
    /// The address of the builder that is being handed an argument, and its stream.
    static HINT: Cell<Option<(usize, Queue)>> = const { Cell::new(None) };
}

/// Clears [`HINT`] when it goes, in a panic too.
struct Hint;

impl Hint {
    #[inline]
    fn give<B>(builder: &B, queue: Option<Queue>) -> Self {
        HINT.set(queue.map(|queue| (ptr::from_ref(builder).addr(), queue)));
        Self
    }
}

impl Drop for Hint {
    #[inline]
    fn drop(&mut self) {
        HINT.set(None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::StreamHandle;

    #[test]
    fn a_hint_serves_one_builder_and_only_while_it_lives() {
        let [builder, other] = &["one builder", "another"];
        let queue = Queue { stream: StreamHandle(0x10), context: 0x20 };
        let hint = Hint::give(builder, Some(queue));
        assert_eq!((queue_of(builder), queue_of(other)), (Some(queue), None));
        drop(hint);
        assert_eq!(queue_of(builder), None);
    }
}
