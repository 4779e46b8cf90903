//! The pickles of `torch.cuda.memory._dump_snapshot`: the memory as it ended, and how it got there.

use std::collections::HashSet;
use std::io::Read;

use serde::Deserialize;

use super::history::{self, Devices, Event, History};
use crate::input::Pickle;

#[derive(Deserialize)]
#[serde(expecting = "a dictionary with `segments`")]
struct Snapshot {
    segments: Vec<Segment>,
    #[serde(default)]
    device_traces: Vec<Vec<Entry>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a segment")]
struct Segment {
    #[serde(default)]
    device: i64,
    address: u64,
    total_size: u64,
    #[serde(default)]
    stream: i64,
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
struct Entry {
    action: Action,
    addr: Option<u64>,
    size: Option<u64>,
    #[serde(default)]
    stream: i64,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    #[serde(alias = "segment_map")]
    SegmentAlloc,
    #[serde(alias = "segment_unmap")]
    SegmentFree,
    Oom,
    #[serde(other)]
    Other,
}

pub fn read(input: impl Read) -> Result<Devices, String> {
    let pickle = Pickle::read(input)?;
    let snapshot = match pickle.is_list() {
        // What `torch.cuda.memory_snapshot()` gives.
        true => pickle.decode().map(|segments| Snapshot { segments, device_traces: Vec::new() }),
        false => pickle.decode(),
    };
    let Snapshot { segments, device_traces } =
        snapshot.map_err(|why| format!("this pickle is not a PyTorch memory snapshot: {why}"))?;

    let mut devices = Devices::new();
    for segment in &segments {
        if let Ok(device) = u64::try_from(segment.device) {
            add_segment(devices.entry(device).or_default(), segment);
        }
    }
    for (entries, device) in device_traces.iter().zip(0..).filter(|it| !it.0.is_empty()) {
        let history = devices.entry(device).or_default();
        add_events(history, entries).map_err(|why| format!("device {device}: {why}"))?;
        undo_segments(history, entries);
    }
    Ok(devices)
}

/// Adds a segment as if nothing had ever happened in it.
fn add_segment(history: &mut History, segment: &Segment) {
    history.peak_reserved = history.peak_reserved.saturating_add(segment.total_size);
    history.reserved_before = history.peak_reserved;
    let (mut next, stream) = (segment.address, segment.stream as u64);
    for block in &segment.blocks {
        let address = block.address.unwrap_or(next);
        next = address.wrapping_add(block.size);
        if block.state != State::Inactive {
            let bytes = block.requested_size.unwrap_or(block.size);
            history.lasting.push(history::Block { address, bytes, stream });
        }
    }
}

fn add_events(history: &mut History, entries: &[Entry]) -> Result<(), String> {
    // A free completes later than it is requested if other streams use the block. The file does not
    // say which, so the block stays live until then. `skip_actions` can leave either action out.
    let has_completions = entries.iter().any(|entry| entry.action == Action::FreeCompleted);
    let free = if has_completions { Action::FreeCompleted } else { Action::FreeRequested };
    for (entry, number) in entries.iter().zip(1..) {
        history.failures += u64::from(entry.action == Action::Oom);
        if entry.action == Action::Alloc || entry.action == free {
            let (address, bytes) = (entry.addr.zip(entry.size))
                .ok_or_else(|| format!("event {number} needs both `addr` and `size`"))?;
            let block = history::Block { address, bytes, stream: entry.stream as u64 };
            history.events.push(Event { number, is_free: entry.action == free, block });
        }
    }
    let touched: HashSet<_> = history.events.iter().map(|event| event.block.address).collect();
    history.lasting.retain(|block| !touched.contains(&block.address));
    Ok(())
}

/// Finds what was reserved at each moment, backwards from the end: the start is not in the file.
fn undo_segments(history: &mut History, entries: &[Entry]) {
    let reserved = &mut history.reserved_before;
    for entry in entries.iter().rev() {
        match (entry.action, entry.size) {
            (Action::SegmentAlloc, Some(size)) => *reserved = reserved.saturating_sub(size),
            (Action::SegmentFree, Some(size)) => *reserved = reserved.saturating_add(size),
            _ => {}
        }
        history.peak_reserved = history.peak_reserved.max(*reserved);
    }
}
