//! All that is known of the process, behind a lock that is never held while the GPU is waited for.

use std::sync::{Arc, LazyLock};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};
use vmpool_lock::sync::Unpoisoned;

use super::blocks::Block;
use super::mempool::MemPool;
use super::pool::ContextPool;
use crate::driver::{Context, Device, MemPoolHandle, Stream};
use crate::entry::watch_forks;

static STATE: LazyLock<ShardedLock<State>> = LazyLock::new(|| {
    watch_forks();
    ShardedLock::default()
});

#[derive(Default)]
pub struct State {
    /// One leaves the list only when no thread has its context's lock shared.
    pub pools: Vec<Arc<ContextPool>>,
    /// Those that stream-ordered blocks have kept alive past the end of their context.
    pub ended: Vec<Arc<ContextPool>>,
    /// The contexts whose pool has left that list, and is still being closed.
    pub closing: Vec<Context>,
    /// The contexts from `cuCtxCreate`, once for each count on them. Only those and primary ones get
    /// a pool, since we would not see any other end.
    pub created: Vec<Context>,
    /// The contexts whose pool could not be opened.
    pub failed: Vec<Context>,
    /// The mempools of cards' memory.
    pub mempools: Vec<&'static MemPool>,
    /// The plain blocks that the program has freed, but whose work could not be waited for then.
    pub late_frees: Vec<Block>,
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
    /// The thread that began it, which may be the only one that can end it.
    pub thread: usize,
    /// The program has destroyed its stream, which had to stay for its blocks.
    pub is_orphan: bool,
}

/// The program has let a device reach another's memory.
#[derive(Clone, Copy, PartialEq)]
pub struct Grant {
    pub owner: Device,
    pub peer: Device,
    /// The peer's context, if the grant is for plain blocks. It is `None` for a mempool's.
    pub context: Option<Context>,
}

pub fn read() -> ShardedLockReadGuard<'static, State> {
    STATE.read().unpoisoned()
}

pub fn write() -> ShardedLockWriteGuard<'static, State> {
    STATE.write().unpoisoned()
}

/// Whether a capture is open in any context, since one may forbid calls to every thread.
pub fn has_capture() -> bool {
    !read().captures.is_empty()
}

/// The mempool with this handle, if it is of a card's memory. A default one is added at first need.
pub fn mempool(handle: MemPoolHandle) -> Option<&'static MemPool> {
    let known = read().mempool(handle);
    known.or_else(|| {
        let (device, mut state) = (handle.default_of()?, write());
        if state.mempool(handle).is_none() {
            state.mempools.push(MemPool::new(handle, device, true));
        }
        state.mempool(handle)
    })
}

impl State {
    pub fn pool_of(&self, context: Context) -> Option<&Arc<ContextPool>> {
        self.pools.iter().find(|pool| pool.context == context)
    }

    /// The newest with this handle, since the driver may reuse one before we hear of its end.
    pub fn mempool(&self, handle: MemPoolHandle) -> Option<&'static MemPool> {
        self.mempools.iter().copied().rfind(|mempool| mempool.handle == handle)
    }

    /// How much of a device's cache is kept for its mempools.
    pub fn claims_on(&self, device: Device) -> usize {
        self.mempools.iter().filter(|it| it.device == device).map(|it| it.claim()).sum()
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
