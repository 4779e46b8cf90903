//! The front end for small blocks: size classes over slabs, with one [`Cache`] for each stream.
//!
//! [`Lists`] is the lock-free half, and all that a warm allocation or free touches. [`Cache`] is
//! the half behind the heap's lock, which moves blocks between the lists and their slabs.
//!
//! `loom-tests` also compiles this folder alone, so it may use nothing else of the crate but `sync`,
//! `exclusion` and `tuning`.

#![forbid(unsafe_code)]

mod cache;
mod lists;
mod size;
mod usage;

pub(crate) use self::cache::{Cache, Drain, Tally};
pub(crate) use self::lists::{ListId, Lists, Slot};
pub(crate) use self::size::{Class, MAX_SMALL};
