//! Keeps an exported block's memory until its owner and all its importers are done.

use std::mem;
use std::sync::{Arc, Mutex};

use super::handle::Shared;
use crate::error::Result;
use crate::heap::DeferredFree;
use crate::ipc::{Listing, Offer, Ticket};
use crate::span::Span;
use crate::sync::Unpoisoned;

/// The block's side of its export.
pub(super) struct Export {
    /// `None` once the block is freed.
    listing: Option<Listing>,
    claim: Arc<Claim>,
}

/// Shared by the block and its importers. The last of them ends the export, and takes the heap's
/// lock to do so. It needs no stream, so the block's may be long gone.
pub(super) struct Claim {
    shared: Arc<Shared>,
    parked: Mutex<Option<DeferredFree>>,
}

impl Export {
    pub fn new(shared: &Arc<Shared>, block: Span) -> Result<(Self, Ticket)> {
        let (chunks, offset) = shared.heap.lock().begin_export(block)?;
        let claim = Arc::new(Claim { shared: Arc::clone(shared), parked: Mutex::default() });
        let place = Span { start: offset, len: block.len };
        let listing = Listing::new(Offer::new(&shared.device, chunks, place, claim.clone()))?;
        let ticket = listing.ticket();
        Ok((Self { listing: Some(listing), claim }, ticket))
    }

    pub fn ticket(&self) -> Option<Ticket> {
        self.listing.as_ref().map(Listing::ticket)
    }

    pub fn void_ticket(&mut self) {
        self.listing = None;
    }

    /// Ends the export, unless importers still have the block. Its ticket is void.
    pub fn into_claim(self) -> Option<Arc<Claim>> {
        Arc::try_unwrap(self.claim).err()
    }
}

impl Claim {
    /// Holds the block's free back until the export ends.
    pub fn keep(&self, parked: DeferredFree) {
        *self.parked.lock().unpoisoned() = Some(parked);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let parked = self.parked.get_mut().unpoisoned().take();
        match self.shared.enter() {
            Ok(mut heap) => heap.end_export(parked),
            // A forked child must not be the one to drop the pool.
            Err(_) => mem::forget((Arc::clone(&self.shared), parked)),
        }
    }
}
