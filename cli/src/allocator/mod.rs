//! What a trace can be replayed through: vmpool, one of the driver's own allocators, or a model of
//! PyTorch's.

mod backend;
mod driver;
mod expandable;
mod interface;
mod pool;

pub use backend::{Backend, BackendArgs};
pub use driver::{MemAlloc, MemAllocAsync};
pub use expandable::{Bound, Expandable, LARGE_PAGE};
pub use interface::Allocator;
pub use pool::{Pooled, Settings};
