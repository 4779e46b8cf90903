//! Buffers that are owned by their address alone, as foreign code owns memory.

use std::collections::hash_map::Entry;

use bytemuck::Pod;

use super::device::DeviceBuffer;
use crate::alloc::{Block, Shape};
use crate::error::{Error, Result};
use crate::pool::Pool;
use crate::sync::Unpoisoned;

impl<T: Pod> DeviceBuffer<T> {
    /// Gives up the buffer without freeing it, and returns its address, which is 0 if it has no
    /// bytes. It stays live, and keeps its pool alive, until [`from_raw`](Self::from_raw).
    ///
    /// ```
    /// # use vmpool::{DeviceBuffer, Pool, testing::HostCard};
    /// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
    /// let address = pool.stream().alloc_from(&[1_u32, 2, 3])?.into_raw();
    /// // SAFETY: whoever had the address is done with it.
    /// let buffer = unsafe { DeviceBuffer::<u32>::from_raw(&pool, address, 3) }?;
    /// assert_eq!(buffer.to_vec()?, [1, 2, 3]);
    /// # Ok::<(), vmpool::Error>(())
    /// ```
    #[must_use = "losing the address leaks the buffer and its pool"]
    pub fn into_raw(self) -> u64 {
        let block = self.into_block();
        let (address, shared) = (block.address, block.stream().state().shared.clone());
        if block.bytes == 0 {
            return 0;
        }
        if shared.born.is_current() {
            shared.raw_blocks.lock().unpoisoned().insert(address, Box::new(block));
        }
        address as u64
    }

    /// Takes back, as `len` elements, a buffer of `pool` that [`into_raw`](Self::into_raw) gave up.
    /// It has the stream that it had, and still knows the others that used it.
    ///
    /// It fails if no such buffer is at `address`, or if it is too short or misaligned for them.
    /// With address 0 and no bytes, the result is a new empty buffer on the pool's own stream.
    ///
    /// # Safety
    /// The caller owns `address`, and nothing uses it as its own from now on. Work that is still
    /// queued on it is on the buffer's stream, or on one that is or will be
    /// [recorded](Self::record_use) before the drop.
    pub unsafe fn from_raw(pool: &Pool, address: u64, len: usize) -> Result<Self> {
        let (shared, bytes) = (pool.shared(), Shape::of::<T>(len, 1)?.bytes);
        shared.born.check()?;
        if address == 0 && bytes == 0 {
            return pool.stream().alloc(len);
        }
        let suits = |it: &Block| bytes <= it.bytes && it.address.is_multiple_of(align_of::<T>());
        let found = match shared.raw_blocks.lock().unpoisoned().entry(address as usize) {
            Entry::Occupied(it) if it.get().downcast_ref().is_some_and(suits) => Some(it.remove()),
            _ => None,
        };
        let block = found.and_then(|it| it.downcast().ok()).ok_or_else(|| {
            let name = std::any::type_name::<T>();
            Error::invalid(format_args!("the pool has no raw `[{name}; {len}]` at {address:#x}"))
        })?;
        Ok(Self::new(*block, len))
    }
}
