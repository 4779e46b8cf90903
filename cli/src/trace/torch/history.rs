//! What both of PyTorch's formats come down to: one device's events, which start in mid-run.

use std::collections::{BTreeMap, HashSet};

use crate::trace::builder::Builder;
use crate::trace::ops::{Torch, Trace, event_name};

/// Each device's history, by its index.
pub type Devices = BTreeMap<u64, History>;

#[derive(Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub bytes: u64,
    pub stream: u64,
}

pub struct Event {
    /// Its place in the file's list, from 1.
    pub number: u64,
    pub is_free: bool,
    pub block: Block,
}

#[derive(Default)]
pub struct History {
    pub events: Vec<Event>,
    /// Live from before the first event until after the last.
    pub lasting: Vec<Block>,
    pub reserved_before: u64,
    pub peak_reserved: u64,
    /// Requests that PyTorch had no memory for.
    pub failures: u64,
}

impl History {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.lasting.is_empty()
    }

    /// The blocks that are older than the events, and that one of them frees.
    pub fn freed_older(&self) -> impl Iterator<Item = Block> {
        let mut seen = HashSet::new();
        let is_older = move |event: &&Event| seen.insert(event.block.address) && event.is_free;
        self.events.iter().filter(is_older).map(|event| event.block)
    }

    /// The older blocks in address order, and then the events.
    pub fn trace(&self, device: u64) -> Result<Trace, String> {
        let mut older: Vec<_> = self.freed_older().chain(self.lasting.iter().copied()).collect();
        older.sort_by_key(|block| block.address);
        let older: Vec<_> =
            older.into_iter().map(|block| Event { number: 0, is_free: false, block }).collect();

        let (mut builder, mut unmatched) = (Builder::default(), 0);
        for event in older.iter().chain(&self.events) {
            unmatched += u64::from(event.is_free != builder.is_live(event.block.address));
            event
                .add_to(&mut builder)
                .map_err(|why| format!("{}: {why}", event_name(event.number)))?;
        }
        let trace = builder.finish();
        // Less than was live means that the file lacks the events which would tell.
        let peak_reserved = Some(self.peak_reserved).filter(|&peak| peak >= trace.peak_live.max(1));
        let torch = Torch { device: Some(device), peak_reserved };
        Ok(Trace { torch, notes: self.notes(unmatched, peak_reserved), ..trace })
    }

    fn notes(&self, unmatched: u64, peak_reserved: Option<u64>) -> Vec<String> {
        let mut notes = Vec::new();
        if self.events.is_empty() {
            notes.push(
                "there is no history, only the blocks of one moment, so PyTorch's reserve may be \
                 for a higher peak: call `torch.cuda.memory._record_memory_history()` at the start"
                    .to_owned(),
            );
        } else if peak_reserved == Some(self.reserved_before) {
            notes.push(
                "PyTorch's reserve was at its peak when the recording began, so it may be for a \
                 higher peak than the file shows"
                    .to_owned(),
            );
        }
        if unmatched > 0 {
            notes.push(format!("events whose allocation or free the file lacks: {unmatched}"));
        }
        if let count @ 1.. = self.failures {
            notes.push(format!("left out requests that PyTorch had no memory for: {count}"));
        }
        notes
    }
}

impl Event {
    /// A block whose free was not recorded ends when its address is given out again.
    fn add_to(&self, builder: &mut Builder) -> Result<(), String> {
        let Block { address, bytes, stream } = self.block;
        builder.set_line(self.number);
        if builder.is_live(address) {
            builder.free(address)?;
        }
        if self.is_free { Ok(()) } else { builder.alloc(address, bytes, stream) }
    }
}
