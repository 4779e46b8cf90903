//! Which stream a cudarc call is about to queue on.

use std::any::Any;
use std::fmt::{self, Debug, Write};
use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::alloc::Stream;
use crate::driver::StreamHandle;

/// A stream's handle with its context's, since every context's default stream is null.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Queue {
    pub stream: StreamHandle,
    pub context: usize,
}

impl Queue {
    #[inline]
    pub fn of(stream: &CudaStream) -> Self {
        let context = stream.context().cu_ctx() as usize;
        Self { stream: StreamHandle(stream.cu_stream() as usize), context }
    }

    /// `LaunchArgs` shows its stream nowhere but in its `Debug` output. Should that change, the
    /// answer is `None`, and launches are ordered the slow way, which needs no stream.
    pub fn from_debug_output(launch: &impl Debug) -> Option<Self> {
        let mut opening = Opening { bytes: [0; _], len: 0 };
        // The error only stops the formatting early.
        let _ = write!(opening, "{launch:?}");
        let text = str::from_utf8(&opening.bytes[..opening.len]).ok()?;
        let text = text.strip_prefix("LaunchArgs { stream: CudaStream { cu_stream: 0x")?;
        let (stream, text) = text.split_once(',')?;
        let text = text.strip_prefix(" ctx: CudaContext { cu_device: ")?.split_once(',')?.1;
        let (context, _) = text.strip_prefix(" cu_ctx: 0x")?.split_once(',')?;
        let number = |digits| usize::from_str_radix(digits, 16).ok();
        Some(Self { stream: StreamHandle(number(stream)?), context: number(context)? })
    }

    pub fn shares_context_with(self, stream: &Stream) -> bool {
        let context = stream.state().raw.device.backend().context();
        context.is_some_and(|context| context.handle() as usize == self.context)
    }

    pub fn is(self, stream: &Stream) -> bool {
        self.stream == stream.state().raw.handle() && self.shares_context_with(stream)
    }
}

/// The cudarc stream that `stream` was adopted from, or else a default stream.
///
/// cudarc reads the context from it, or queues work there after asking for the address, which
/// orders that work. A wrapper around the pool's own handle could be cloned and outlive it.
pub(super) fn cudarc_stream(stream: &Stream) -> Option<&Arc<CudaStream>> {
    let raw = &stream.state().raw;
    let keepers = [raw.keeper(), raw.device.backend().context().and_then(|it| it.keeper())];
    keepers.into_iter().flatten().find_map(|keeper| (&**keeper as &dyn Any).downcast_ref())
}

/// The start of a text, with no heap allocation.
struct Opening {
    bytes: [u8; 144],
    len: usize,
}

impl Write for Opening {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = self.bytes.get_mut(self.len..self.len + text.len()).ok_or(fmt::Error)?;
        room.copy_from_slice(text.as_bytes());
        self.len += text.len();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(stream: &str, context: &str) -> Option<(usize, usize)> {
        let queue = Queue::from_debug_output(&format_args!(
            "LaunchArgs {{ stream: CudaStream {{ {stream}, ctx: CudaContext {{ cu_device: 15, \
             {context}, {}",
            "and so on ".repeat(50)
        ))?;
        Some((queue.stream.0, queue.context))
    }

    #[test]
    fn a_launch_names_its_stream_and_context() {
        assert_eq!(read("cu_stream: 0x0", "cu_ctx: 0x5a10"), Some((0, 0x5a10)));
        let widest = read("cu_stream: 0xffffffffffffffff", "cu_ctx: 0xfffffffffffffffe");
        assert_eq!(widest, Some((usize::MAX, usize::MAX - 1)));
    }

    #[test]
    fn any_other_form_names_none() {
        assert_eq!(read("handle: 0x10", "cu_ctx: 0x5a10"), None);
        assert_eq!(read("cu_stream: 0x10", "cu_ctx: 23056"), None);
        assert_eq!(read("cu_stream: 0x10", &format!("cu_ctx: 0x{}", "0".repeat(99))), None);
    }
}
