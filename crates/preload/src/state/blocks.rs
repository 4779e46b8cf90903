//! What a program may ask of a block. It is the block's user data in the C interface's table.
//!
//! Only this file sets or takes that data, so it is always a `Box<Block>`.

use std::ptr::NonNull;
use std::sync::Arc;

use vmpool_c::user_data::{self, UserData};
use vmpool_sys::CUdeviceptr;

use super::mempool::MemPool;
use crate::driver::{Context, Device, Stream};

#[derive(Clone)]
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
    pub mempool: Option<Arc<MemPool>>,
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
    // SAFETY: the table is locked.
    user_data::containing(address as usize, |data| unsafe { block_at(data) }.clone())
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
