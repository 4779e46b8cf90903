//! Keeps an exported block's memory, and its chunks as they are, until its owner and all of its
//! importers are done.

use std::mem;
use std::sync::{Arc, Mutex};

use super::transport::{Listing, Offer, Ticket, check_support};
use crate::driver::{Chunk, Mapping};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{DeferredFree, Feature, FeatureId, Heap, HeapLock};
use crate::span::Span;
use crate::sync::Unpoisoned;

/// How many blocks other processes have, or may ask for.
#[derive(Default)]
struct Exports(usize);

impl Feature<Heap> for Exports {
    const ID: FeatureId = FeatureId::Exports;
}

/// Fails if any block is exported. An importer would not follow a chunk that is replaced.
pub(crate) fn check_no_exports(heap: &Heap) -> Result<()> {
    let &Exports(count) = heap.features.get();
    let message = || format!("cannot compact or sleep with blocks exported ({count})");
    if count == 0 { Ok(()) } else { Err(Error::new(ErrorKind::Exported, message())) }
}

/// The block's side of its export.
pub(crate) struct Export {
    pub ticket: Ticket,
    /// Whether the block is known to be alone in its chunks, whose slack has been cleared.
    pub is_cleared: bool,
    /// `None` once the block is freed.
    listing: Option<Listing>,
    claim: Arc<Claim>,
}

/// Shared by the block and its importers. The last of them ends the export, and takes the heap's
/// lock to do so. It needs no stream, so the block's may be long gone.
pub(crate) struct Claim {
    heap: Arc<HeapLock>,
    /// The block's free, if that came before its last importer was done.
    parked: Mutex<Option<DeferredFree>>,
}

impl Export {
    pub fn new(lock: &Arc<HeapLock>, block: Span) -> Result<Self> {
        let mut heap = lock.enter()?;
        let (chunks, offset) = chunks_under(&heap, block)?;
        heap.features.get_mut::<Exports>().0 += 1;
        let device = Arc::clone(&heap.device);
        drop(heap);
        let claim = Arc::new(Claim { heap: Arc::clone(lock), parked: Mutex::default() });
        let place = Span { start: offset, len: block.len };
        let listing = Listing::new(Offer::new(&device, chunks, place, claim.clone()))?;
        Ok(Self { ticket: listing.ticket(), is_cleared: false, listing: Some(listing), claim })
    }

    pub fn void_ticket(&mut self) {
        self.listing = None;
    }

    /// Ends the export, unless importers still have the block. Its ticket is void.
    pub fn into_claim(self) -> Option<Arc<Claim>> {
        Arc::try_unwrap(self.claim).err()
    }
}

/// What follows `bytes` in their chunks. It fails unless those chunks lie wholly in the block, which
/// starts with `bytes` and is `block_len` long.
pub(crate) fn slack(heap: &Heap, bytes: Span, block_len: usize) -> Result<Span> {
    let (chunks, offset) = chunks_under(heap, bytes)?;
    let len: usize = chunks.iter().map(|chunk| chunk.len).sum();
    if offset == 0 && len <= block_len || chunks[0].is_dedicated() {
        return Ok(Span::between(bytes.end(), bytes.start + len));
    }
    Err(Error::invalid(
        "this block shares a chunk with other memory, which an importer could read and overwrite: \
         allocate it with `alloc_dedicated` (`vmpool_alloc_dedicated` in C), or trust the importer \
         and use `export_with_neighbours`",
    ))
}

/// The chunks under a live block, and its offset in the first. Drop them before the [`Claim`], since
/// splitting a chunk waits for its last owner.
fn chunks_under(heap: &Heap, block: Span) -> Result<(Vec<Arc<Chunk>>, usize)> {
    check_support(&heap.device)?;
    heap.device.check_awake()?;
    let first = heap.pages.around(block.start).filter(|_| block.len > 0);
    let first = first.ok_or_else(|| Error::invalid("an empty buffer cannot be exported"))?;
    let under = || heap.pages.within(Span::between(first.span.start, block.end()));
    if under().any(Mapping::is_overflow) {
        let message = "a buffer that has overflowed to host memory cannot be exported: \
                       export a copy, made when the card has room";
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok((under().filter_map(Mapping::chunk).cloned().collect(), block.start - first.span.start))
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
        let Ok(mut heap) = self.heap.enter() else {
            // A forked child must not be the one to drop the pool.
            return mem::forget((Arc::clone(&self.heap), parked));
        };
        heap.features.get_mut::<Exports>().0 -= 1;
        parked.into_iter().for_each(|free| heap.unpark(free));
    }
}
