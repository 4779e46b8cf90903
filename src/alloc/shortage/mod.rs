//! Finds memory for a request that missed: first in the pool, then through the application's
//! callbacks, and last in host memory. Every miss comes here, and most end at ordinary growth.

mod libraries;
mod obtain;
mod steps;

pub(crate) use self::obtain::obtain;
pub(crate) use self::steps::{Kind, Need};
