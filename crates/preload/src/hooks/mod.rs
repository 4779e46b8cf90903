//! What the replaced functions do, by subject.

pub mod allocate;
pub mod contexts;
pub mod free;
pub mod mempools;
pub mod peers;
pub mod queries;
pub mod shortage;
pub mod streams;
