//! The public handle to an imitation card. Its methods that take a stream are in `testing`.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::super::MemoryKind;
use super::space::{Bank, Devices};
use super::{Host, Machine};
use crate::error::{Error, Result};

const MAX_DEVICES: usize = Devices::BITS as usize;

/// An imitation GPU in host memory, which costs only the pages that are touched.
///
/// Clones are the same card, and several pools can share one.
#[derive(Clone)]
pub struct HostCard(pub(crate) Host);

impl HostCard {
    /// Device 0 of a new machine, with `bytes` of memory.
    pub fn new(bytes: usize) -> Self {
        let machine = Arc::new(Mutex::new(Machine::new(bytes)));
        Self(Host { machine, ordinal: 0, kind: MemoryKind::Device })
    }

    /// Grants at most `bytes` of addresses at a time, to all pools on this machine together.
    #[must_use]
    pub fn with_address_space(self, bytes: usize) -> Self {
        self.0.lock().address_space = bytes;
        self
    }

    /// Adds the next device to this card's machine, which has room for 64.
    pub fn add_peer(&self, bytes: usize) -> Result<Self> {
        let cards = &mut self.0.lock().cards;
        if cards.len() == MAX_DEVICES {
            return Err(Error::invalid(format_args!("a machine has at most {MAX_DEVICES} cards")));
        }
        cards.push(bytes);
        Ok(Self(Host { ordinal: cards.len() as u32 - 1, ..self.0.clone() }))
    }

    /// The card's memory that pools have taken.
    pub fn in_use(&self) -> usize {
        self.0.lock().space.used(Bank::Card(self.0.ordinal))
    }

    pub(crate) fn backend(&self, kind: MemoryKind) -> Host {
        Host { kind, ..self.0.clone() }
    }
}

impl fmt::Debug for HostCard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostCard").field("device", &self.0.ordinal).finish_non_exhaustive()
    }
}
