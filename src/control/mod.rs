//! Lets other processes of this user see a pool, trim it, limit it and have its cache.
//!
//! A pool's [`Control`] puts up a sign by which it is found. `served` carries out the orders that
//! come, and `message` has their words. They are given by `remote` for the command, and by
//! `sharing` for a pool that has run out.

mod handle;
mod limit;
mod message;
mod remote;
mod served;
mod sharing;

pub(crate) use self::handle::Control;
pub(crate) use self::limit::Limit;
pub(crate) use self::served::Gate;

pub use self::message::PoolStatus;
pub use self::remote::{PendingOrder, RemotePool};
