//! The handle that users hold, its settings, and the memory that it sets aside.

mod builder;
mod copy;
mod graph;
mod handle;
#[cfg(test)]
mod interleavings;
mod relocate;
mod reservation;
mod spill;
mod tag;

pub use self::builder::PoolBuilder;
pub use self::graph::{CaptureScope, GraphMemory};
pub use self::handle::Pool;
pub use self::reservation::Reservation;
pub use self::spill::OutOfMemoryHook;
pub use self::tag::{Tag, TagStats};
