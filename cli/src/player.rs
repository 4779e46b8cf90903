//! The timed loop that puts a trace through an allocator.

use std::time::Instant;

use indicatif::ProgressBar;
use serde::Serialize;
use vmpool_cli::error::Result;
use vmpool_cli::trace::{Op, Trace};

use crate::allocator::Allocator;

/// Operations between two reports of progress.
const BATCH: usize = 1024;

/// Hooks into a pass. `op` is an operation's index. `()` has none, and costs nothing.
pub trait Observer<A: Allocator> {
    fn allocated(&mut self, _op: usize, _: &mut A::Block) -> Result<()> {
        Ok(())
    }

    /// Also called for blocks that the trace never frees.
    fn freeing(&mut self, _: &mut A::Block) -> Result<()> {
        Ok(())
    }

    fn done(&mut self, _: &mut A, _op: usize) -> Result<()> {
        Ok(())
    }

    /// Called once every block is freed and every stream is idle.
    fn finished(&mut self) -> Result<()> {
        Ok(())
    }
}

impl<A: Allocator> Observer<A> for () {}

/// What one pass cost, not counting the frees of blocks that the trace leaves live.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Pass {
    pub seconds: f64,
    pub driver_calls: u64,
}

/// An allocator, and the blocks that a trace has live in it.
pub struct Player<'a, A: Allocator> {
    pub allocator: A,
    trace: &'a Trace,
    progress: &'a ProgressBar,
    blocks: Vec<Option<A::Block>>,
}

impl<'a, A: Allocator> Player<'a, A> {
    pub fn new(allocator: A, trace: &'a Trace, progress: &'a ProgressBar) -> Self {
        Self { allocator, trace, progress, blocks: (0..trace.slots).map(|_| None).collect() }
    }

    /// Plays the trace once. After a failure, the blocks stay as they were when it happened.
    pub fn pass(&mut self, observer: &mut impl Observer<A>) -> Result<Pass> {
        let (trace @ Trace { ops, .. }, progress) = (self.trace, self.progress);
        let calls_before = self.allocator.usage()?.driver_calls;
        progress.set_length(ops.len() as u64);
        progress.set_position(0);
        let start = Instant::now();
        for (batch, first) in ops.chunks(BATCH).zip((0..).step_by(BATCH)) {
            for (&op, index) in batch.iter().zip(first..) {
                self.step(op, index, observer).map_err(|error| error.at(&trace.locate(index)))?;
            }
            progress.inc(batch.len() as u64);
        }
        let seconds = start.elapsed().as_secs_f64();
        let driver_calls = self.allocator.usage()?.driver_calls - calls_before;

        for &slot in &trace.survivors {
            self.free(slot, observer).map_err(|error| error.at(&trace.locate(ops.len() - 1)))?;
        }
        self.allocator.synchronize()?;
        observer.finished()?;
        Ok(Pass { seconds, driver_calls })
    }

    /// Plays the first `count` operations, untimed, and trims before each index in `trims`.
    pub fn play_start(&mut self, count: usize, trims: &[usize]) -> Result<()> {
        self.progress.set_length(count as u64);
        for (index, &op) in self.trace.ops[..count].iter().enumerate() {
            if trims.binary_search(&index).is_ok() {
                self.allocator.trim()?;
            }
            self.step(op, index, &mut ())?;
            self.progress.set_position(index as u64);
        }
        Ok(())
    }

    #[inline(always)]
    fn step(&mut self, op: Op, index: usize, observer: &mut impl Observer<A>) -> Result<()> {
        match op {
            Op::Alloc { slot, stream, bytes } => {
                let block = self.blocks[slot as usize].insert(self.allocator.alloc(bytes, stream)?);
                observer.allocated(index, block)?;
            }
            Op::Use { slot, stream } => {
                let block = self.blocks[slot as usize].as_mut();
                self.allocator.record_use(block.expect("a trace uses only live blocks"), stream)?;
            }
            Op::Free { slot } => self.free(slot, observer)?,
            Op::Trim => self.allocator.trim()?,
        }
        observer.done(&mut self.allocator, index)
    }

    #[inline(always)]
    fn free(&mut self, slot: u32, observer: &mut impl Observer<A>) -> Result<()> {
        let mut block = self.blocks[slot as usize].take().expect("a trace frees only live blocks");
        let outcome = observer.freeing(&mut block);
        self.allocator.free(block);
        outcome
    }
}

impl<A: Allocator> Drop for Player<'_, A> {
    fn drop(&mut self) {
        self.blocks.drain(..).flatten().for_each(|block| self.allocator.free(block));
    }
}
