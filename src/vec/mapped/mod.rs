//! The memory of large vectors. Each has addresses of its own, and grows by mapping more chunks at
//! its end.
//!
//! What a vector gives up, by a shrink or a drop, is *spare*: it stays mapped and off the free lists,
//! so that growing again is free. The heap asks for it back when it needs memory.
//!
//! `table` has the state, and `feature` ties it to the heap. `block` is what
//! [`DeviceVec`](crate::DeviceVec) calls.

mod addresses;
mod ahead;
mod block;
mod feature;
mod forks;
mod growth;
mod spares;
mod table;

pub(crate) use self::ahead::Ahead;
pub(crate) use self::block::moving_in_capture;
pub(crate) use self::table::Growth;
