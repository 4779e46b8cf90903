//! Mutual exclusion that costs its usual user no locked instruction, and anyone else a system call.

#![forbid(unsafe_code)]

mod bias;
mod biased;

pub use self::bias::Bias;
pub use self::biased::{BiasedGuard, BiasedLock};
