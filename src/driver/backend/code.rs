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
        OPERATING_SYSTEM CONTEXT_IS_DESTROYED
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
            CUresult::CONTAINED,
            CUresult::TENSOR_MEMORY_LEAK,
            CUresult::MPS_CLIENT_TERMINATED,
            CUresult::EXTERNAL_DEVICE,
        ]
        .contains(&CUresult(self.0))
    }

    /// Whether a call that gave this may succeed if it is made again.
    pub fn may_pass(self) -> bool {
        let lasting = [Self::INVALID_VALUE, Self::INVALID_CONTEXT, Self::INVALID_HANDLE];
        !self.is_fatal() && !lasting.contains(&self)
    }

    /// What to look at, if the driver gave this at start-up.
    pub fn start_up_hint(self) -> Option<&'static str> {
        Some(match CUresult(self.0) {
            CUresult::NO_DEVICE => "check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
            CUresult::STUB_LIBRARY => {
                "the toolkit's stub is ahead of the driver on the library path"
            }
            CUresult::DEVICE_UNAVAILABLE => {
                "the card is busy, or its compute mode bars this process"
            }
            CUresult::OPERATING_SYSTEM => "a system call failed: check access to /dev/nvidia*",
            CUresult::SYSTEM_NOT_READY => {
                "a service that the driver needs, such as the fabric manager, is not up"
            }
            CUresult::SYSTEM_DRIVER_MISMATCH => {
                "the driver library and the kernel module differ in version"
            }
            CUresult::COMPAT_NOT_SUPPORTED_ON_DEVICE => {
                "a forward-compatibility library is loaded, and this card cannot use one"
            }
            _ => return None,
        })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sticky_errors_are_fatal_and_start_up_errors_have_a_hint() {
        for code in [226, 700, 721, 810, 911].map(Code) {
            assert!(code.is_fatal() && code.to_string().starts_with("CUDA_ERROR_"), "{code}");
        }
        for code in [46, 304, 802, 804].map(Code) {
            assert!(!code.is_fatal() && code.to_string().starts_with("CUDA_ERROR_"), "{code}");
            assert!(code.start_up_hint().is_some(), "{code}");
        }
    }
}
