//! Everything that talks to the CUDA driver, or to its imitation in host memory.
//!
//! `backend` has the bare calls. The other files wrap them in owned address ranges, chunks and
//! mappings, so that a step that fails unwinds by `Drop`. None of those drops waits for queued work:
//! the heap drops a mapping only once a fence has passed, or before any caller has seen its address.

mod addresses;
mod backend;
pub(crate) mod buffer_ids;
mod device;
mod mapping;
mod owned;
mod probe;
mod saved;
mod table;
#[cfg(test)]
mod tests;
mod trial;

pub use self::backend::MemoryKind;
pub(crate) use self::backend::{
    Address, Backend, Call, ChunkHandle, Code, EventHandle, MemoryInfo, Outcome, Pattern, Purpose,
    StreamHandle, StreamId, Stretch, Transfer, available_host_memory,
};
pub(crate) use self::backend::{cuda, host};
#[cfg(test)]
pub(crate) use self::device::BEFORE_CALL;
pub use self::device::is_in_driver_call;
pub(crate) use self::device::{Device, Undo};
pub(crate) use self::mapping::{Mapping, open};
pub(crate) use self::owned::{AddressRange, Chunk};
pub use self::probe::Probe;
pub(crate) use self::saved::{Contents, HostPages, HostPart, SavedChunk, TagId};
pub(crate) use self::table::{Batch, Discards, PageTable, Source};
pub(crate) use self::trial::chunks_work;
