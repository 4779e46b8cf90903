//! What the replaced functions do, by subject.

pub mod allocate;
pub mod chunks;
pub mod contexts;
mod exempt;
pub mod free;
pub mod ipc;
pub mod mempools;
pub mod peers;
pub mod queries;
pub mod shortage;
pub mod streams;
pub mod transfers;
