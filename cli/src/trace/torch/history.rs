//! What both of PyTorch's formats come down to: one device's events, which start in mid-run.

use std::collections::{BTreeMap, HashSet};

use crate::trace::builder::Builder;
use crate::trace::ops::{Op, Trace, event_name};
use crate::trace::recorded::{Gap, Recorder, Refusal, Torch};

/// Each device's history, by its index.
pub type Devices = BTreeMap<u64, History>;

#[derive(Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub bytes: u64,
    pub stream: u64,
}

#[derive(Clone, Copy)]
pub enum Event {
    Alloc(Block),
    Free(Block),
    /// PyTorch gave memory back to the driver.
    Release,
    /// PyTorch had no memory for a request.
    Refusal {
        bytes: u64,
        stream: u64,
        reserved: u64,
        card_free: Option<u64>,
    },
}

#[derive(Default)]
pub struct History {
    /// Each with its place in the file's list, from 1.
    pub events: Vec<(u64, Event)>,
    /// Live from before the first event until after the last.
    pub lasting: Vec<Block>,
    pub reserved_before: u64,
    pub peak_reserved: u64,
    /// The most that was live by PyTorch's own count, if the file has that.
    pub peak_allocated: Option<u64>,
    /// The bytes of blocks that are live at the end, though their last event is a free.
    pub unseen: u64,
    pub recorder: Option<Recorder>,
    /// Those that only the format's reader can see.
    pub gaps: Vec<Gap>,
}

impl History {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.lasting.is_empty()
    }

    /// The blocks that are older than the events, and that one of them frees.
    pub fn freed_older(&self) -> impl Iterator<Item = Block> {
        let mut seen = HashSet::new();
        self.events.iter().filter_map(move |&(_, event)| match event {
            Event::Alloc(block) | Event::Free(block) if seen.insert(block.address) => {
                matches!(event, Event::Free(_)).then_some(block)
            }
            _ => None,
        })
    }

    /// The older blocks in address order, and then the events.
    pub fn trace(&self, device: u64) -> Result<Trace, String> {
        let mut older: Vec<_> = self.freed_older().chain(self.lasting.iter().copied()).collect();
        older.sort_by_key(|block| block.address);
        let older = older.into_iter().map(|block| (0, Event::Alloc(block)));

        let mut reading = Reading { unseen: self.unseen, ..Reading::default() };
        for (number, event) in older.chain(self.events.iter().copied()) {
            reading.add(number, event).map_err(|why| format!("{}: {why}", event_name(number)))?;
        }
        let Reading { builder, unmatched, unseen, releases, refusal, refusals } = reading;
        let mut trace = builder.finish();
        if unmatched > 0 {
            trace
                .notes
                .push(format!("events whose allocation or free the file lacks: {unmatched}"));
        }
        if let count @ 1.. = refusals.saturating_sub(1) {
            trace.notes.push(format!("left out earlier requests that PyTorch refused: {count}"));
        }
        trace.torch = Torch {
            device: Some(device),
            // Less than was live means that the file lacks the events which would tell.
            peak_reserved: Some(self.peak_reserved).filter(|&peak| peak >= trace.peak_live.max(1)),
            gaps: Vec::new(),
            recorder: self.recorder,
            reserved_before: self.reserved_before,
            unseen: self.peak_allocated.map_or(unseen, |peak| peak.saturating_sub(trace.peak_live)),
            releases,
            refusal,
        };
        trace.torch.gaps = self.gaps_of(&trace, unmatched);
        Ok(trace)
    }

    fn gaps_of(&self, Trace { torch, ops, .. }: &Trace, unmatched: u64) -> Vec<Gap> {
        let is_last = |refusal: Refusal| {
            !ops[refusal.after_ops..].iter().any(|op| matches!(op, Op::Alloc { .. }))
        };
        let found = [
            (Gap::Stopped, torch.refusal.is_some_and(is_last)),
            (Gap::LateStart, self.reserved_before > 0 && !self.gaps.contains(&Gap::NoHistory)),
            (Gap::LostEvents, unmatched > 0 || torch.unseen > 0),
            (
                Gap::NoReserve,
                torch.peak_reserved.is_none() || self.recorder == Some(Recorder::Vmpool),
            ),
        ];
        let found = found.into_iter().filter_map(|(gap, is_there)| is_there.then_some(gap));
        found.chain(self.gaps.iter().copied()).collect()
    }
}

/// A trace in the making, and what its events have shown so far.
#[derive(Default)]
struct Reading {
    builder: Builder,
    unmatched: u64,
    unseen: u64,
    releases: Vec<usize>,
    refusal: Option<Refusal>,
    refusals: u64,
}

impl Reading {
    fn add(&mut self, number: u64, event: Event) -> Result<(), String> {
        let builder = &mut self.builder;
        let after_ops = builder.ops() as usize;
        builder.set_line(number);
        match event {
            Event::Alloc(Block { address, bytes, stream }) => {
                // A block whose free was not recorded ends when its address is given out again.
                if builder.is_live(address) {
                    self.unmatched += 1;
                    builder.free(address)?;
                }
                builder.alloc(address, bytes, stream)?;
            }
            Event::Free(block) if builder.is_live(block.address) => builder.free(block.address)?,
            Event::Free(block) => {
                self.unmatched += 1;
                self.unseen = self.unseen.saturating_add(block.bytes);
            }
            Event::Release if self.releases.last() == Some(&after_ops) => {}
            Event::Release => self.releases.push(after_ops),
            Event::Refusal { bytes, stream, reserved, card_free } => {
                self.refusals += 1;
                self.refusal = Some(Refusal {
                    event: number,
                    after_ops,
                    stream: builder.known_stream(stream),
                    requested_bytes: bytes,
                    reserved_bytes: reserved,
                    card_free_bytes: card_free,
                });
            }
        }
        Ok(())
    }
}
