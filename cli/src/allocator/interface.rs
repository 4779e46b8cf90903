//! What the player needs of an allocator, and what an allocator tells of its memory.

use vmpool::Extent;
use vmpool_cli::error::Result;

pub trait Allocator {
    type Block;

    fn alloc(&mut self, bytes: u64, stream: u16) -> Result<Self::Block>;

    /// Makes the block's free wait for `stream` too. A free that waits for all needs no telling.
    fn record_use(&mut self, _: &mut Self::Block, _stream: u16) -> Result<()> {
        Ok(())
    }

    fn free(&mut self, block: Self::Block) {
        drop(block);
    }

    /// Gives free memory back to the driver. An allocator that keeps none has nothing to do.
    fn trim(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for every stream.
    fn synchronize(&mut self) -> Result<()>;

    /// May be slow, so timed loops do not call it.
    fn usage(&mut self) -> Result<Usage>;

    /// What is mapped where, in address order. Empty if the allocator does not say.
    fn layout(&self) -> Vec<Extent> {
        Vec::new()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub held: u64,
    pub peak_held: u64,
    pub peak_overflow: u64,
    pub driver_calls: u64,
}
