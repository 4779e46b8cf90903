//! The pickles of `torch.cuda.memory._dump_snapshot`: the memory as it ended, and how it got there.

use std::io::Read;

use serde::Deserialize;

use crate::input::Pickle;

#[derive(Deserialize)]
#[serde(expecting = "a dictionary with `segments`")]
pub struct Snapshot {
    pub segments: Vec<Segment>,
    /// Each device's history, by its index.
    #[serde(default)]
    pub device_traces: Vec<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a segment")]
pub struct Segment {
    #[serde(default)]
    pub device: i64,
    pub address: u64,
    pub total_size: u64,
    #[serde(default)]
    pub stream: i64,
    #[serde(default)]
    pub is_expandable: bool,
    #[serde(default)]
    segment_pool_id: (i64, i64),
    /// They tile the segment in order.
    blocks: Vec<Block>,
}

#[derive(Deserialize)]
#[serde(expecting = "a block")]
struct Block {
    address: Option<u64>,
    size: u64,
    requested_size: Option<u64>,
    state: State,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum State {
    ActiveAllocated,
    #[serde(alias = "active_awaiting_free")]
    ActivePendingFree,
    Inactive,
}

#[derive(Deserialize)]
#[serde(expecting = "an event")]
pub struct Entry {
    pub action: Action,
    pub addr: Option<u64>,
    pub size: Option<u64>,
    #[serde(default)]
    pub stream: i64,
    /// What the card had left at an out-of-memory error.
    pub device_free: Option<u64>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    SegmentAlloc,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    Oom,
    #[serde(other)]
    Other,
}

impl Snapshot {
    pub fn read(input: impl Read) -> Result<Self, String> {
        let pickle = Pickle::read(input)?;
        match pickle.is_list() {
            // What `torch.cuda.memory_snapshot()` gives.
            true => pickle.decode().map(|segments| Self { segments, device_traces: Vec::new() }),
            false => pickle.decode(),
        }
        .map_err(|why| format!("this pickle is not a PyTorch memory snapshot: {why}"))
    }
}

impl Segment {
    /// Whether it belongs to a graph's pool or a `MemPool`.
    pub fn is_private(&self) -> bool {
        self.segment_pool_id != (0, 0)
    }

    /// The address of each live block, and the bytes that were asked for.
    pub fn live_blocks(&self) -> impl Iterator<Item = (u64, u64)> {
        let mut next = self.address;
        self.blocks.iter().filter_map(move |block| {
            let address = block.address.unwrap_or(next);
            next = address.wrapping_add(block.size);
            let bytes = block.requested_size.unwrap_or(block.size);
            (block.state != State::Inactive).then_some((address, bytes))
        })
    }
}
