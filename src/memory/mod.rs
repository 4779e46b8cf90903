//! Owned address ranges, chunks and mappings, so that a step that fails unwinds by `Drop`.
//!
//! None of these drops waits for queued work. The heap drops a mapping only once a fence has
//! passed, or before any caller has seen its address.

pub(crate) mod buffer_ids;
mod device;
mod owned;
mod probe;
mod table;
#[cfg(test)]
mod tests;

#[cfg(test)]
pub(crate) use self::device::BEFORE_CALL;
pub use self::device::is_in_driver_call;
pub(crate) use self::device::{Device, Undo};
pub(crate) use self::owned::{AddressRange, Chunk, Mapping, open};
pub use self::probe::Probe;
pub(crate) use self::table::{Batch, PageTable, Source};
