//! All that is known of the process, behind a lock that is never held while the GPU is waited for.

use std::sync::{Arc, LazyLock, RwLock, RwLockReadGuard, RwLockWriteGuard};

use vmpool_lock::sync::Unpoisoned;

use super::mempool::MemPool;
use super::pool::ContextPool;
use crate::driver::{Context, Device, MemPoolHandle, Stream};
use crate::entry::watch_forks;

static STATE: LazyLock<RwLock<State>> = LazyLock::new(|| {
    watch_forks();
    RwLock::default()
});

#[derive(Default)]
pub struct State {
    /// Only `pools` clones these, under the context's lock.
    pub pools: Vec<Arc<ContextPool>>,
    /// The contexts whose pool has left that list, and is still being closed.
    pub closing: Vec<Context>,
    /// The contexts from `cuCtxCreate`, once for each count on them. Only those and primary ones get
    /// a pool, since we would not see any other end.
    pub created: Vec<Context>,
    /// The contexts whose pool could not be opened.
    pub failed: Vec<Context>,
    /// The mempools that have no special properties.
    pub mempools: Vec<Arc<MemPool>>,
    pub grants: Vec<Grant>,
    pub captures: Vec<Capture>,
    /// The device of each pool that was ever opened.
    opened: Vec<Device>,
}

/// A graph capture that has begun and not ended.
#[derive(Clone, Copy, PartialEq)]
pub struct Capture {
    pub context: Context,
    /// The one on which it began.
    pub stream: Stream,
}

/// The program has let a device reach another's memory.
#[derive(Clone, Copy, PartialEq)]
pub struct Grant {
    pub owner: Device,
    pub peer: Device,
    /// The peer's context, if the grant is for plain blocks. It is `None` for a mempool's.
    pub context: Option<Context>,
}

pub fn read() -> RwLockReadGuard<'static, State> {
    STATE.read().unpoisoned()
}

pub fn write() -> RwLockWriteGuard<'static, State> {
    STATE.write().unpoisoned()
}

/// Whether a capture is open in any context, since one may forbid calls to every thread.
pub fn has_capture() -> bool {
    !read().captures.is_empty()
}

impl State {
    pub fn pool_of(&self, context: Context) -> Option<&Arc<ContextPool>> {
        self.pools.iter().find(|pool| pool.context == context)
    }

    /// The newest with this handle, since the driver may reuse one before we hear of its end.
    pub fn mempool(&self, handle: MemPoolHandle) -> Option<&Arc<MemPool>> {
        self.mempools.iter().rfind(|mempool| mempool.handle == handle)
    }

    /// Notes that a pool is being opened on `device`, and says how many have come before it.
    pub fn count_opening(&mut self, device: Device) -> usize {
        self.opened.push(device);
        self.opened.iter().filter(|&&it| it == device).count() - 1
    }

    pub fn grants_of(&self, owner: Device) -> Vec<Grant> {
        self.grants.iter().copied().filter(|grant| grant.owner == owner).collect()
    }
}
