//! The functions of the header, by subject. Each checks its arguments, and turns an error or a
//! panic into a status. What the Python package or `vmpool run` needs too is a method of the
//! handle, which the C function calls.

mod block;
mod copy;
mod graph;
mod pool;
mod sharing;
mod sleep;
mod stats;
mod tag;
mod vector;

pub use self::block::*;
pub use self::copy::*;
pub use self::graph::*;
pub use self::pool::*;
pub use self::sharing::*;
pub use self::sleep::*;
pub use self::stats::*;
pub use self::tag::*;
pub use self::vector::*;
