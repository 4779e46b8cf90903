//! A GPU memory pool on CUDA's virtual memory calls.
//!
//! **A request succeeds whenever the granules that live blocks touch, plus the request rounded up to
//! granules, fit under the pool's limit and on the card**, however scattered the free memory is. A
//! granule is 2 MiB. The pool may wait for the GPU to keep that promise, unless asked through
//! [`Stream::try_alloc`]. Memory that a graph or a reservation keeps counts as live, and fixed and
//! managed pools, which cannot remap, promise nothing.
//!
//! A [`DeviceVec`] grows without copying, and small blocks come from lock-free lists. The driver is
//! loaded at run time, so this crate builds with no CUDA toolkit, and [`testing::HostCard`] runs it
//! with no GPU.
//!
//! ```
//! use vmpool::{DeviceVec, Pool, testing::HostCard};
//!
//! // On a GPU: `Pool::new(0)?`.
//! let pool = Pool::builder().host(HostCard::new(8 << 30)).build()?;
//! let stream = pool.stream();
//!
//! let weights = stream.alloc_from(&[0.5_f32; 1024])?;
//! let mut history = DeviceVec::new(stream);
//! history.extend_from_device(&weights)?;
//! history.push(1.0)?;
//!
//! assert_eq!(history.get(1024)?, 1.0);
//! println!("{}", pool.stats());
//! # Ok::<(), vmpool::Error>(())
//! ```

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("vmpool supports 64-bit Linux only");

// docs/design.md gives the order of these layers.
mod alloc;
mod arena;
mod buffer;
mod bytes;
mod control;
#[cfg(feature = "cudarc")]
mod cudarc;
mod driver;
mod error;
mod exit;
mod fork;
mod heap;
mod ipc;
mod neighbours;
mod observe;
mod overflow;
mod placement;
pub mod plan;
mod pool;
mod raw;
mod relocate;
mod report;
mod retry;
mod signals;
mod small;
mod span;
mod stream;
pub mod testing;
mod tuning;
mod vec;

pub use bytemuck::Pod;
use vmpool_lock::{exclusion, sync};

pub use self::alloc::Stream;
pub use self::arena::Arena;
pub use self::buffer::{DeviceBuffer, DeviceSlice, DeviceSliceMut, HostBuffer, Import};
#[cfg(feature = "cudarc")]
pub use self::cudarc::Launch;
pub use self::driver::MemoryKind;
pub use self::error::{Error, ErrorKind, Result, Shortage};
pub use self::ipc::Ticket;
pub use self::observe::{Extent, ExtentKind, LiveBlock, Stats};
pub use self::pool::{
    CaptureScope, GraphMemory, OutOfMemoryHook, Pool, PoolBuilder, Reservation, Tag, TagStats,
};
pub use self::relocate::Sleep;
pub use self::report::{Card, Report};
pub use self::vec::DeviceVec;

/// For the C interface and the command alone. Any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::control::{PendingOrder, PoolStatus, RemotePool};
    pub use crate::driver::is_in_driver_call;
    pub use crate::exit::{spawn, unless_exiting};
    pub use crate::fork::FirstProcess;
    pub use crate::neighbours::{Neighbour, Neighbours};
    pub use crate::raw::{Entries, Entry, OwnShard, Shard, Table};
    pub use crate::relocate::check_tag_name;
    pub use crate::signals::without_signals;
}
