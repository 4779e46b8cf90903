//! What a program may ask of a block. It is the block's user data in the C interface's table.
//!
//! Only this file sets or takes that data, so it is always a `Box<Block>`.

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use vmpool_c::user_data::{self, UserData};
use vmpool_sys::CUdeviceptr;

use super::mempool::MemPool;
use crate::driver::{Context, Device, Stream};

#[derive(Clone, Copy)]
pub struct Block {
    pub start: CUdeviceptr,
    pub len: usize,
    /// No other block of the process has had it.
    pub id: u64,
    pub device: Device,
    /// Of its pool. `None` once a stream-ordered block has outlived that context.
    pub context: Option<Context>,
    /// The program's stream, or the pool's own for a plain block.
    pub stream: Stream,
    /// Where a stream-ordered block was asked for. `None` for a plain one.
    pub mempool: Option<&'static MemPool>,
    /// The program has set `SYNC_MEMOPS`: a synchronous copy or fill must be over when it returns.
    pub syncs_memops: bool,
}

impl Block {
    /// Whether it has the `len` bytes from `address`, which lies in it.
    pub fn has_room(&self, address: CUdeviceptr, len: usize) -> bool {
        len <= self.len - (address - self.start) as usize
    }
}

/// Far above the numbers that the driver gives to its own allocations. Each thread takes a batch at
/// a time, so that threads share no counter.
pub fn fresh_id() -> u64 {
    const BATCH: u64 = 1 << 16;
    static NEXT_BATCH: AtomicU64 = AtomicU64::new(1 << 62);
    thread_local!(static NEXT: Cell<u64> = const { Cell::new(0) });
    let is_spent = NEXT.get().is_multiple_of(BATCH);
    let id = if is_spent { NEXT_BATCH.fetch_add(BATCH, Relaxed) } else { NEXT.get() };
    NEXT.set(id + 1);
    id
}

/// Describes a block that the C interface has just allocated.
pub fn insert(block: Block) {
    block.mempool.iter().for_each(|mempool| mempool.add(block.len));
    user_data::set(block.start as usize, NonNull::from(Box::leak(Box::new(block))).cast());
}

/// Forgets the block at `start`, if it is of `context`. Of two threads that try, one gets it.
pub fn remove(start: CUdeviceptr, context: Option<Context>) -> Option<Box<Block>> {
    // SAFETY: the table is locked.
    let is_it = |data| unsafe { block_at(data) }.context == context;
    let data = user_data::take_if(start as usize, is_it)?;
    // SAFETY: `insert` made it from a box, and it has left the table.
    let block = unsafe { Box::from_raw(data.cast::<Block>().as_ptr()) };
    block.mempool.iter().for_each(|mempool| mempool.remove(block.len));
    Some(block)
}

/// The block that `address` lies in.
pub fn containing(address: CUdeviceptr) -> Option<Block> {
    with_containing(address, |block| *block)
}

/// Shows `change` the block that `address` lies in, with part of the table locked.
pub fn with_containing<T>(address: CUdeviceptr, change: impl Fn(&mut Block) -> T) -> Option<T> {
    // SAFETY: the table is locked.
    user_data::containing(address as usize, |data| change(unsafe { block_at(data) }))
}

/// For a context that is ending: parts its stream-ordered blocks from it, since they stay valid,
/// and returns the addresses of its plain ones, which must be freed.
pub fn end_context(context: Context) -> Vec<CUdeviceptr> {
    let mut plain = Vec::new();
    user_data::for_each(|data| {
        // SAFETY: the table is locked.
        let block = unsafe { block_at(data) };
        if block.context == Some(context) {
            match block.mempool {
                Some(_) => block.context = None,
                None => plain.push(block.start),
            }
        }
    });
    plain
}

/// # Safety
/// The table has shown `data` to a closure, and the result does not outlive that call.
unsafe fn block_at<'a>(data: UserData) -> &'a mut Block {
    // SAFETY: `insert` made it from a box, which others reach only under the same lock.
    unsafe { data.cast().as_mut() }
}
