//! Blocks that are shared with other processes, and memory that is open to other devices.
//!
//! `export` keeps a block's memory for as long as other processes have it, and `imports` unmaps
//! theirs once no work can reach it. `transport` carries the chunks from one process to the other,
//! and the orders of `control` too.

mod export;
mod imports;
mod peers;
mod transport;

pub(crate) use self::export::{Export, imported, slack};
pub(crate) use self::imports::Imports;
pub(crate) use self::peers::Peers;
pub(crate) use self::transport::{Errand, Imported, Posting, Service, Sign};

pub use self::transport::Ticket;
