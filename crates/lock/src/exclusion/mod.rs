//! Mutual exclusion that costs its usual user no locked instruction, and anyone else a system call.

#![forbid(unsafe_code)]

mod biased;
mod bias;

pub use self::biased::{BiasedGuard, BiasedLock};
pub use self::bias::Bias;
