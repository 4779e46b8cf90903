//! What a trace can be replayed through: vmpool, or one of the driver's own allocators.

mod backend;
mod driver;
mod interface;
mod pool;

pub use backend::{Backend, BackendArgs};
pub use driver::{MemAlloc, MemAllocAsync};
pub use interface::Allocator;
pub use pool::{Pooled, Settings};
