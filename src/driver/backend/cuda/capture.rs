//! The one driver call of a warm allocation, with nothing around it.

use vmpool_sys::{self as sys, Driver};

use super::super::StreamHandle;

/// A short way to ask whether a stream is in a capture.
#[derive(Clone, Copy)]
pub(crate) struct CaptureCheck(pub &'static Driver);

impl CaptureCheck {
    /// True if the driver says that `stream` is in no capture. Otherwise ask the backend.
    ///
    /// It enters no context, so for a default stream it asks about that of the thread's current one,
    /// which is where the caller's own work would go.
    ///
    /// # Safety
    /// `stream` is live.
    #[inline(always)]
    pub unsafe fn finds_none(self, stream: StreamHandle) -> bool {
        let mut status = sys::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the stream is live, and the pointer is to a status.
        let result = unsafe { self.0.cuStreamIsCapturing(stream.as_raw(), &mut status) };
        result == sys::CUresult::SUCCESS && status == sys::CU_STREAM_CAPTURE_STATUS_NONE
    }
}
