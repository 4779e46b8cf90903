//! The live blocks of all pools, so that a pointer alone can be freed and a wrong one is caught.

mod detached;
mod lifetime;
mod queries;
mod stream_counts;
mod table;
pub mod user_data;

pub(crate) use self::detached::{allocate_async, free_async};
pub(crate) use self::lifetime::{allocate, forget_released, forget_streams, free};
pub(crate) use self::queries::{extent_around, record_use, with_attached_buffer, with_buffer};
