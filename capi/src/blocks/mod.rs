//! The live blocks of all pools, so that a pointer alone can be freed and a wrong one is caught.

mod lifetime;
mod queries;
mod stream_counts;
mod table;
pub mod user_data;

pub(crate) use self::lifetime::{allocate, forget_released, free};
pub(crate) use self::queries::{record_use, with_buffer};
