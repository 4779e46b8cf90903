//! `DeviceBuffer::into_raw` and `from_raw`.

use std::sync::Arc;

use bytemuck::Pod;
use once_cell::race::OnceBox;

use super::table::Table;
use crate::alloc::{Block, Shape};
use crate::buffer::DeviceBuffer;
use crate::error::{Error, Result};
use crate::fork::Process;
use crate::pool::Pool;

/// The raw blocks of all pools that one process has made.
struct RawBlocks {
    process: Process,
    table: Table<Option<Block>>,
    /// A forked child starts afresh, since this table may have been locked at the fork.
    in_child: OnceBox<Self>,
}

fn table() -> &'static Table<Option<Block>> {
    static FIRST: OnceBox<RawBlocks> = OnceBox::new();
    let new = || {
        let (process, table) = (Process::current(), Table::empty());
        Box::new(RawBlocks { process, table, in_child: OnceBox::new() })
    };
    let mut blocks = FIRST.get_or_init(new);
    while !blocks.process.is_current() {
        blocks = blocks.in_child.get_or_init(new);
    }
    &blocks.table
}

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
        let (address, bytes) = (block.address, block.bytes);
        if bytes == 0 {
            return 0;
        }
        if block.stream().state().shared.born.is_current() {
            table().insert(address, bytes, Some(block));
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
        let suits = |block: &Block| {
            Arc::ptr_eq(&block.stream().state().shared, shared)
                && bytes <= block.bytes
                && block.address.is_multiple_of(align_of::<T>())
        };
        let found = table().remove_if(address as usize, |it| it.as_ref().is_some_and(suits));
        let block = found.flatten().ok_or_else(|| {
            let name = std::any::type_name::<T>();
            Error::invalid(format_args!("the pool has no raw `[{name}; {len}]` at {address:#x}"))
        })?;
        Ok(Self::new(block, len))
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;
    use crate::testing::HostCard;

    #[test]
    fn a_child_forked_while_the_table_is_locked_can_use_a_pool_of_its_own() {
        let round_trip = || {
            let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
            let address = pool.stream().alloc::<u8>(1)?.into_raw();
            // SAFETY: the address has no other owner.
            unsafe { DeviceBuffer::<u8>::from_raw(&pool, address, 1) }.map(drop)
        };
        round_trip().unwrap();
        let (_locked, mut status) = (table().lock_to_insert(), -1);
        // SAFETY: the child never returns, and is killed if it hangs.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(10);
                    libc::_exit(i32::from(!matches!(catch_unwind(round_trip), Ok(Ok(())))))
                }
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
    }
}
