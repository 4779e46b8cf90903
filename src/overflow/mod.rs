//! Overflow: host memory that stands in for the card's when a request would otherwise fail.
//!
//! A host chunk has no primary mapping. It is mapped only in the window or the vector that it was
//! made for, so it is on no free list, is never reused, and goes back to the driver when those
//! addresses are unmapped. The warm paths know nothing of it.

mod memory;
mod messages;

pub(crate) use self::memory::{allocate, divide, give_up_chunk, map_chunks};
pub(crate) use self::messages::{announce, note_prospects, note_refusal};
