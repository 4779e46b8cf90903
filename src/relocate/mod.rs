//! Sleep and compaction, which take chunks from under live blocks and put others at the same
//! addresses.
//!
//! A chunk that is gone leaves a place in the page table wherever it was mapped. Those places are
//! discarded as mappings are, so windows and blocks can go while their memory sleeps.
//!
//! A sleep, a wake and a compaction each begin when no job is under way, and let the lock go only
//! for jobs. So they take turns, and see no range that is pending.

mod backup;
mod compact;
mod moves;
mod rest;
mod sleep;
mod tags;
mod wake;

pub(crate) use self::compact::compact;
pub use self::sleep::Sleep;
pub(crate) use self::sleep::sleep;
pub use self::tags::check_tag_name;
pub(crate) use self::tags::{Choice, Tags};
pub(crate) use self::wake::{lack, wake};
