//! Checks that operations make sense together, and renumbers their blocks and streams densely.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::ops::{Op, Trace};
use crate::size::Bytes;

const MAX_OPS: u64 = 100_000_000;
const MAX_BLOCK: u64 = 1 << 48;
const MAX_LIVE: u64 = 1 << 60;

struct Block {
    slot: u32,
    bytes: u64,
    op: usize,
    line: u64,
}

/// A [`Trace`] in the making.
#[derive(Default)]
pub struct Builder {
    trace: Trace,
    line: u64,
    live: HashMap<u64, Block>,
    live_bytes: u64,
    /// Reused newest first, so that a replay's table of blocks stays in the CPU's cache.
    spare_slots: Vec<u32>,
    streams: HashMap<u64, u16>,
    /// The allocations that go before all other operations, each with its line.
    first: Vec<(Op, u64)>,
}

impl Builder {
    /// Says where the next operations come from.
    pub fn set_line(&mut self, line: u64) {
        self.line = line;
    }

    /// How many operations there are so far.
    pub fn ops(&self) -> u64 {
        (self.first.len() + self.trace.ops.len()) as u64
    }

    /// The ids of the live blocks, in no order.
    pub fn live_ids(&self) -> impl Iterator<Item = u64> {
        self.live.keys().copied()
    }

    /// Whether the block `id` is live.
    pub fn is_live(&self, id: u64) -> bool {
        self.live.contains_key(&id)
    }

    /// The index of `stream`, if an operation has used it.
    pub fn known_stream(&self, stream: u64) -> Option<u16> {
        self.streams.get(&stream).copied()
    }

    /// Adds an allocation. `id` names the block until it is freed.
    pub fn alloc(&mut self, id: u64, bytes: u64, stream: u64) -> Result<(), String> {
        let slot = self.spare_slots.pop().unwrap_or(self.live.len() as u32);
        let op = self.begin(id, slot, bytes, stream)?;
        self.trace.peak_live = self.trace.peak_live.max(self.live_bytes);
        self.push(op)
    }

    /// Adds an allocation before all the operations so far.
    pub fn alloc_at_start(&mut self, id: u64, bytes: u64, stream: u64) -> Result<(), String> {
        let unused_slot = (self.live.len() + self.spare_slots.len()) as u32;
        let op = self.begin(id, unused_slot, bytes, stream)?;
        self.trace.peak_live += bytes;
        self.first.push((op, self.line));
        check_live(self.trace.peak_live)
    }

    /// Makes a block live, and gives the operation that allocates it.
    fn begin(&mut self, id: u64, slot: u32, bytes: u64, stream: u64) -> Result<Op, String> {
        if bytes > MAX_BLOCK {
            return Err(format!("{bytes} bytes is over the limit of {} a block", Bytes(MAX_BLOCK)));
        }
        check_live(self.live_bytes + bytes)?;
        if let Some(Block { line, .. }) = self.live.get(&id) {
            return Err(format!("this block is still live: line {line} allocated it"));
        }
        let stream = self.stream_index(stream)?;
        self.live.insert(id, Block { slot, bytes, op: self.trace.ops.len(), line: self.line });
        self.live_bytes += bytes;
        Ok(Op::Alloc { slot, stream, bytes })
    }

    /// Adds a use of the live block `id` on `stream`.
    pub fn record_use(&mut self, id: u64, stream: u64) -> Result<(), String> {
        let block = self.live.get(&id).ok_or("this block is not live, so no stream can use it")?;
        let (slot, stream) = (block.slot, self.stream_index(stream)?);
        self.push(Op::Use { slot, stream })
    }

    /// Adds the free of the live block `id`.
    pub fn free(&mut self, id: u64) -> Result<(), String> {
        let Block { slot, bytes, .. } = (self.live.remove(&id))
            .ok_or("this block is not live: a double free, or it was never allocated")?;
        self.live_bytes -= bytes;
        self.spare_slots.push(slot);
        self.push(Op::Free { slot })
    }

    /// Adds a trim.
    pub fn trim(&mut self) -> Result<(), String> {
        self.push(Op::Trim)
    }

    /// The trace, which has no name yet.
    pub fn finish(mut self) -> Trace {
        self.trace.ops.splice(..0, self.first.iter().map(|&(op, _)| op));
        self.trace.lines.splice(..0, self.first.iter().map(|&(_, line)| line));
        let mut survivors: Vec<_> = self.live.values().collect();
        survivors.sort_unstable_by_key(|block| block.op);
        Trace {
            slots: self.live.len() + self.spare_slots.len(),
            streams: self.streams.len(),
            survivors: survivors.iter().map(|block| block.slot).collect(),
            ..self.trace
        }
    }

    fn stream_index(&mut self, stream: u64) -> Result<u16, String> {
        let known = self.streams.len();
        match self.streams.entry(stream) {
            Entry::Occupied(entry) => Ok(*entry.get()),
            Entry::Vacant(entry) => u16::try_from(known)
                .map(|index| *entry.insert(index))
                .map_err(|_| format!("over the limit of {known} streams")),
        }
    }

    fn push(&mut self, op: Op) -> Result<(), String> {
        if self.ops() >= MAX_OPS {
            return Err(format!("over the limit of {MAX_OPS} operations"));
        }
        self.trace.ops.push(op);
        self.trace.lines.push(self.line);
        Ok(())
    }
}

fn check_live(bytes: u64) -> Result<(), String> {
    match bytes > MAX_LIVE {
        true => Err(format!("live blocks add up to over the limit of {}", Bytes(MAX_LIVE))),
        false => Ok(()),
    }
}
