//! Sleep and compaction, which take chunks from under live blocks and put others at the same
//! addresses.
//!
//! Both keep the heap's lock while they do so, since nothing may use the pool's memory anyway. The
//! free lists do not change, so blocks can be freed while the pool sleeps.

mod compact;
mod sleep;

pub(crate) use self::compact::compact;
pub(crate) use self::sleep::{Contents, SavedChunk, fall_asleep, sleep, wake};
