//! What a trace can be replayed through: vmpool, or one of the driver's own allocators.

mod backend;
mod driver;
mod interface;
mod pool;

pub use backend::{Backend, BackendArgs, BackendName};
pub use driver::{MemAlloc, MemAllocAsync};
#[cfg(test)]
pub use interface::Usage;
pub use interface::{Allocator, Content, Span};
pub use pool::{Pooled, Settings};
