//! What CuPy calls for each array, which would take too long in Python.

mod allocator;
mod field;
mod memory;
pub mod retype;
mod slow_path;
mod usage;

pub use allocator::CupyAllocator;
