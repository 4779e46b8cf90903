//! Why a backend refused a call.

use std::fmt;

use vmpool_sys::CUresult;

use super::Call;
use crate::error::Error;

pub(crate) type Outcome<T = ()> = Result<T, Code>;

/// A backend's reason for a failure. Every backend uses CUDA's numbers, since callers see them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Code(u32);

macro_rules! codes {
    ($($name:ident)*) => { $(pub const $name: Self = Self(CUresult::$name.0);)* };
}

impl Code {
    codes! {
        INVALID_VALUE INVALID_DEVICE INVALID_CONTEXT INVALID_HANDLE OUT_OF_MEMORY ILLEGAL_ADDRESS
        NOT_READY NOT_PERMITTED NOT_SUPPORTED UNKNOWN CAPTURED_EVENT STREAM_CAPTURE_IMPLICIT
        STREAM_CAPTURE_INVALIDATED STREAM_CAPTURE_ISOLATION STREAM_CAPTURE_UNSUPPORTED
    }

    /// What the CUDA driver's `result` says of a call.
    #[inline]
    pub fn check(result: CUresult) -> Outcome {
        result.ok().map_err(|result| Self(result.0))
    }

    /// Whether the context is dead: nothing runs in it, and nothing will again.
    pub fn is_fatal(self) -> bool {
        [
            CUresult::DEINITIALIZED,
            CUresult::ECC_UNCORRECTABLE,
            CUresult::ILLEGAL_ADDRESS,
            CUresult::LAUNCH_TIMEOUT,
            CUresult::CONTEXT_IS_DESTROYED,
            CUresult::ASSERT,
            CUresult::HARDWARE_STACK_ERROR,
            CUresult::ILLEGAL_INSTRUCTION,
            CUresult::MISALIGNED_ADDRESS,
            CUresult::INVALID_ADDRESS_SPACE,
            CUresult::INVALID_PC,
            CUresult::LAUNCH_FAILED,
        ]
        .contains(&CUresult(self.0))
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        CUresult(self.0).fmt(f)
    }
}

impl Error {
    #[cold]
    pub(crate) fn driver(call: Call, code: Code) -> Self {
        Self::failed_call(call.name(), code.0, code)
    }

    /// The backend's reason, if a call to it is what failed.
    pub(crate) fn code(&self) -> Option<Code> {
        self.driver_call().map(|(_, code)| Code(code))
    }
}
