//! Keeps an exported block's memory until its owner and all of its importers are done.
//!
//! An export names a block and holds no chunk, so its ticket outlasts a sleep or a compaction. Only
//! an import pins the chunks, which are those under the block at its first request.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex};

use slab::Slab;

use super::transport::{Listing, Loan, Offer, Ticket, check_support};
use crate::driver::{Chunk, Mapping};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{DeferredFree, Feature, FeatureId, Heap, HeapLock};
use crate::span::Span;
use crate::stream::TagState;
use crate::sync::Unpoisoned;

/// The block of each import that has yet to end.
#[derive(Default)]
struct Lent(Slab<Span>);

impl Feature<Heap> for Lent {
    const ID: FeatureId = FeatureId::Exports;
}

/// The blocks that an importer has just now, each once, at the addresses that their users have.
/// Their chunks must stay, since an importer would not follow one that is replaced.
pub(crate) fn imported(heap: &Heap) -> impl Iterator<Item = Span> {
    let blocks = heap.features.get::<Lent>().0.iter().map(|(_, &block)| (block.start, block));
    BTreeMap::from_iter(blocks).into_values()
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

/// Shared by the block and its importers. The last of them ends the export, and may take the heap's
/// lock to do so. It needs no stream, so the block's may be long gone.
pub(crate) struct Claim {
    heap: Arc<HeapLock>,
    block: Span,
    tag: Option<Arc<TagState>>,
    /// The block's free, if that came before its last importer was done.
    parked: Mutex<Option<DeferredFree>>,
}

/// One import's entry in [`Lent`].
struct Pin {
    claim: Arc<Claim>,
    key: usize,
}

impl Export {
    pub fn new(lock: &Arc<HeapLock>, block: Span, tag: Option<Arc<TagState>>) -> Result<Self> {
        // What no importer could have is refused now.
        lock.enter().and_then(|heap| chunks_under(&heap, block).map(drop))?;
        let (heap, parked) = (Arc::clone(lock), Mutex::default());
        let claim = Arc::new(Claim { heap, block, tag, parked });
        let listing = Listing::new(claim.clone())?;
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
    if offset == 0 && len <= block_len || chunks.first().is_some_and(|it| it.is_dedicated()) {
        return Ok(Span::between(bytes.end(), bytes.start + len));
    }
    Err(Error::invalid(
        "this block shares a chunk with other memory, which an importer could read and overwrite: \
         allocate it with `alloc_dedicated` (`vmpool_alloc_dedicated` in C), or trust the importer \
         and use `export_with_neighbours`",
    ))
}

/// The chunks under a live block, and its offset in the first. Drop them before the [`Claim`], since
/// splitting a chunk waits for its last owner. It fails if the pool is asleep.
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

impl Offer for Claim {
    fn lend(self: Arc<Self>) -> Result<Loan> {
        let mut heap = self.heap.enter()?;
        self.tag.as_deref().map_or(Ok(()), TagState::check_awake)?;
        let (chunks, offset) = chunks_under(&heap, self.block)?;
        let key = heap.features.get_mut::<Lent>().0.insert(self.block);
        let pin = Box::new(Pin { claim: Arc::clone(&self), key });
        Ok(Loan::new(&heap.device, chunks, Span { start: offset, len: self.block.len }, pin))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if let Ok(mut heap) = self.claim.heap.enter() {
            heap.features.get_mut::<Lent>().0.try_remove(self.key);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let parked = self.parked.get_mut().unpoisoned().take();
        if !self.heap.born.is_current() {
            // A forked child must not be the one to drop the pool.
            mem::forget((Arc::clone(&self.heap), parked));
        } else if let Some(free) = parked {
            self.heap.lock().unpark(free);
        }
    }
}
