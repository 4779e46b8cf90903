//! Sleep and compaction, which take chunks from under live blocks and put others at the same
//! addresses.
//!
//! A chunk that is gone leaves a place in the page table wherever it was mapped. Those places are
//! discarded as mappings are, so windows and blocks can go while their memory sleeps.
//!
//! Sleeps and wakes take turns, and let the lock go only for jobs. A compaction, or a sleep of the
//! whole pool, begins when no job is under way. A tag's sleep waits only for those on its own memory.

mod backup;
mod checks;
mod compact;
mod cuts;
mod moves;
mod sleep;
mod tags;
mod wake;

pub(crate) use self::compact::compact;
pub use self::sleep::Sleep;
pub(crate) use self::sleep::sleep;
pub use self::tags::check_tag_name;
pub(crate) use self::tags::{Choice, Tags};
pub(crate) use self::wake::{lack, wake};
