//! A snapshot has only the memory as it ended. Undoing its entries one by one finds how it began.

use std::collections::{BTreeMap, HashMap};

use super::history::{Block, Event, History};
use super::snapshot::{Action, Entry, Segment};
use crate::trace::recorded::{Gap, Recorder};

/// Each of PyTorch's own segments is a whole number of these.
const PAGE: u64 = 2 << 20;

/// One device's memory, at the entry that was last undone.
#[derive(Default)]
struct Rewind {
    /// Its events are newest first.
    history: History,
    reserved: u64,
    /// The segments of private pools, by address. A graph needs all of its pool at each replay,
    /// whichever blocks are live, so each stands in the history as one block.
    private: BTreeMap<u64, Block>,
    /// The other blocks that are live at the end, until an event at their address is found.
    lasting: HashMap<u64, Block>,
}

pub fn history(segments: &[Segment], entries: &[Entry]) -> Result<History, String> {
    let mut rewind = Rewind::default();
    segments.iter().for_each(|segment| rewind.add(segment));
    let has = |action| entries.iter().any(|entry| entry.action == action);
    let moves = [Action::Alloc, Action::FreeRequested, Action::FreeCompleted, Action::Oom];
    let gaps = &mut rewind.history.gaps;
    gaps.extend((!moves.into_iter().any(has)).then_some(Gap::NoHistory));
    gaps.extend((!rewind.private.is_empty()).then_some(Gap::PrivatePools));

    // A free completes later than it is requested if other streams use the block. The file does not
    // say which, so the block stays live until then. `skip_actions` can leave either action out.
    let free =
        if has(Action::FreeCompleted) { Action::FreeCompleted } else { Action::FreeRequested };
    for (index, entry) in entries.iter().enumerate().rev() {
        let number = index as u64 + 1;
        let event = rewind.undo(entry, free).map_err(|why| format!("event {number} {why}"))?;
        rewind.history.events.extend(event.map(|event| (number, event)));
    }
    let Rewind { mut history, reserved, private, lasting } = rewind;
    history.events.reverse();
    history.lasting = lasting.into_values().chain(private.into_values()).collect();
    Ok(History {
        reserved_before: reserved,
        recorder: Some(recorder(segments, entries)),
        ..history
    })
}

impl Rewind {
    fn add(&mut self, segment: &Segment) {
        self.set_reserved(self.reserved.saturating_add(segment.total_size));
        let (address, stream) = (segment.address, segment.stream as u64);
        if segment.is_private() {
            return self.keep_private(Block { address, bytes: segment.total_size, stream });
        }
        for (address, bytes) in segment.live_blocks() {
            self.lasting.insert(address, Block { address, bytes, stream });
        }
    }

    /// Goes back to just before `entry`, and gives what it means for a replay.
    fn undo(&mut self, entry: &Entry, free: Action) -> Result<Option<Event>, &'static str> {
        let (bytes, stream) = (entry.size.unwrap_or(0), entry.stream as u64);
        let block = entry.addr.zip(entry.size).map(|(address, _)| Block { address, bytes, stream });
        Ok(match entry.action {
            action if action == Action::Alloc || action == free => {
                self.undo_block(block.ok_or("needs both `addr` and `size`")?, action == free)
            }
            Action::SegmentAlloc | Action::SegmentMap => {
                self.set_reserved(self.reserved.saturating_sub(bytes));
                block.filter(|&block| self.take_private(block)).map(Event::Alloc)
            }
            Action::SegmentFree | Action::SegmentUnmap => {
                self.set_reserved(self.reserved.saturating_add(bytes));
                Some(Event::Release)
            }
            Action::Oom => {
                let (bytes, card_free) = (entry.size.ok_or("needs a `size`")?, entry.device_free);
                Some(Event::Refusal { bytes, stream, reserved: self.reserved, card_free })
            }
            _ => None,
        })
    }

    fn undo_block(&mut self, block: Block, is_free: bool) -> Option<Event> {
        if self.private_at(block.address).is_some() {
            return None;
        }
        if let Some(last) = self.lasting.remove(&block.address).filter(|_| is_free) {
            self.history.unseen = self.history.unseen.saturating_add(last.bytes);
        }
        Some(if is_free { Event::Free(block) } else { Event::Alloc(block) })
    }

    fn set_reserved(&mut self, bytes: u64) {
        self.reserved = bytes;
        self.history.peak_reserved = self.history.peak_reserved.max(bytes);
    }

    fn keep_private(&mut self, segment: Block) {
        self.private.extend((segment.bytes > 0).then_some((segment.address, segment)));
    }

    fn private_at(&self, address: u64) -> Option<Block> {
        let (_, &segment) = self.private.range(..=address).next_back()?;
        (address - segment.address < segment.bytes).then_some(segment)
    }

    /// Cuts `part` out of the private segment that it lies in, if there is one.
    fn take_private(&mut self, part: Block) -> bool {
        let Some(segment) = self.private_at(part.address) else { return false };
        self.private.remove(&segment.address);
        let before = part.address - segment.address;
        let after = (segment.bytes - before).saturating_sub(part.bytes);
        let address = part.address.wrapping_add(part.bytes);
        self.keep_private(Block { bytes: before, ..segment });
        self.keep_private(Block { address, bytes: after, ..segment });
        true
    }
}

/// Goes by the memory and not by the snapshot's settings, which a program can change as it runs
/// and a platform can ignore.
fn recorder(segments: &[Segment], entries: &[Entry]) -> Recorder {
    // The shim shows each tensor as a segment, and its free memory as one at address 0.
    let is_shims = |it: &Segment| it.address == 0 || !it.total_size.is_multiple_of(PAGE);
    if segments.iter().any(|segment| segment.is_expandable && is_shims(segment)) {
        return Recorder::Vmpool;
    }
    let bytes = |is_expandable, action| -> u128 {
        let kept = segments.iter().filter(|it| it.is_expandable == is_expandable);
        let made = entries.iter().filter(|it| it.action == action).filter_map(|it| it.size);
        kept.map(|it| it.total_size).chain(made).map(u128::from).sum()
    };
    match bytes(true, Action::SegmentMap) > bytes(false, Action::SegmentAlloc) {
        true => Recorder::ExpandableSegments,
        false => Recorder::Default,
    }
}
