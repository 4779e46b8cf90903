//! The real driver, reached past this library's hooks.

mod handles;
pub mod loader;

pub use self::handles::{Context, Device, MemPoolHandle, Outcome, Stream, copy_between, find_all};
