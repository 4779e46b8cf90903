//! Takes chunks from under their addresses, brings them back, and copies their contents.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::driver::{
    Address, Call, Chunk, Contents, Discards, HostPart, Mapping, SavedChunk, Source, TagId,
    Transfer,
};
use crate::error::Result;
use crate::heap::Heap;
use crate::span::Span;
use crate::stream::RawStream;
use crate::tuning::MOVE_BATCH;

/// A chunk, or what is left of one, with its addresses.
pub(super) struct Placed<T> {
    pub chunk: Arc<T>,
    /// That of the memory in which it lies.
    pub tag: TagId,
    /// An address that stays while the lock is let go, as a window's may not.
    pub span: Span,
    /// Everywhere that it was seen.
    pub places: Vec<Address>,
}

impl<T> Placed<T> {
    /// The places that still have it.
    fn places_now(&self, heap: &Heap, find: fn(&Mapping) -> Option<&Arc<T>>) -> Vec<Span> {
        let has_it = |it: &&Mapping| find(it).is_some_and(|it| Arc::ptr_eq(it, &self.chunk));
        let mappings = self.places.iter().filter_map(|&at| heap.pages.around(at));
        mappings.filter(has_it).map(|it| it.span).collect()
    }

    fn with<U>(&self, chunk: Arc<U>) -> Placed<U> {
        Placed { chunk, tag: self.tag, span: self.span, places: self.places.clone() }
    }
}

/// The chunks that may be replaced. Overflow takes nothing from the card, and others may have
/// registered a dedicated block's chunk.
pub(super) fn on_card(heap: &Heap) -> Vec<Placed<Chunk>> {
    list(heap, |it| it.chunk().filter(|_| !it.is_overflow() && !it.is_dedicated()))
}

/// The chunks that are to come back.
pub(super) fn saved(heap: &Heap) -> Vec<Placed<SavedChunk>> {
    list(heap, Mapping::saved)
}

fn list<T>(heap: &Heap, find: fn(&Mapping) -> Option<&Arc<T>>) -> Vec<Placed<T>> {
    let mut places: FxHashMap<_, Vec<_>> = FxHashMap::default();
    for (chunk, at) in heap.pages.all().filter_map(|it| Some((find(it)?, it.span.start))) {
        places.entry(Arc::as_ptr(chunk)).or_default().push(at);
    }
    let lasting = heap.lasting_addresses().into_iter();
    let mappings = lasting.flat_map(|(span, tag)| heap.pages.within(span).map(move |it| (it, tag)));
    let describe = |(mapping, tag): (&Mapping, _)| {
        let chunk = Arc::clone(find(mapping)?);
        let places = places.remove(&Arc::as_ptr(&chunk))?;
        Some(Placed { chunk, tag, span: mapping.span, places })
    };
    mappings.filter_map(describe).collect()
}

/// Groups `items` in order, so that one group's driver calls can overlap the next one's copies.
pub(super) fn batches<T>(items: Vec<T>, len: impl Fn(&T) -> usize) -> impl Iterator<Item = Vec<T>> {
    let mut items = items.into_iter().peekable();
    std::iter::from_fn(move || {
        let (mut batch, mut total) = (vec![], 0);
        while let Some(item) = items.next_if(|_| total < MOVE_BATCH) {
            total += len(&item);
            batch.push(item);
        }
        (total > 0).then_some(batch)
    })
}

/// Unmaps a chunk everywhere, and keeps those places for `parts`, side by side. No work may still
/// reach it.
pub(super) fn put_away<'a>(
    heap: &mut Heap,
    chunk: Placed<Chunk>,
    parts: impl IntoIterator<Item = &'a Arc<SavedChunk>>,
) {
    let (places, mut offset) = (chunk.places_now(heap, Mapping::chunk), 0);
    drop(heap.pages.remove(Discards::unmap(places.clone())));
    for part in parts {
        heap.pages.insert(places.iter().map(|it| Mapping::place_for(part, it.start + offset)));
        offset += part.len;
    }
}

/// Maps a chunk for each of `saved` at the places that were kept for it, or else none. It neither
/// fills them nor asks the budget.
pub(super) fn bring_back(
    heap: &mut Heap,
    saved: &[Placed<SavedChunk>],
) -> Result<Vec<Placed<Chunk>>> {
    heap.device.retry_owed()?;
    let (mut chunks, mut items) = (Vec::new(), Vec::new());
    for it in saved {
        let (chunk, places) = (it.chunk.chunk()?, it.places_now(heap, Mapping::saved));
        items.extend(places.into_iter().map(|at| (at, Source::Existing(Arc::clone(&chunk)))));
        chunks.push(it.with(chunk));
    }
    // Neighbours share the call that gives access.
    items.sort_unstable_by_key(|(span, _)| span.start);
    let mappings = heap.pages.batch(items).run()?;
    heap.pages.insert(mappings);
    Ok(chunks)
}

/// Queues the copies of what is mapped from `start` on to `parts`.
///
/// # Safety
/// Both must stay until the stream has finished, or [`RawStream::synchronize_before_unmapping`] has
/// returned.
pub(super) unsafe fn download(
    stream: &RawStream,
    start: Address,
    parts: &[HostPart],
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { transfer(stream, start, parts, Call::Download) }
}

/// Queues the copies that fill a chunk which has been brought back.
///
/// # Safety
/// As for [`download`].
pub(super) unsafe fn upload(stream: &RawStream, saved: &Placed<SavedChunk>) -> Result<()> {
    let Contents::OnHost(parts) = &saved.chunk.contents else { return Ok(()) };
    // SAFETY: the caller's promise.
    unsafe { transfer(stream, saved.span.start, parts, Call::Upload) }
}

unsafe fn transfer(
    on: &RawStream,
    mut card: Address,
    parts: &[HostPart],
    call: Call,
) -> Result<()> {
    for HostPart { pages, span } in parts {
        pages.prepare();
        let (host, len, is_upload) = (span.start, span.len, call == Call::Upload);
        let transfer = Transfer { card, host, len, is_upload };
        // SAFETY: the caller keeps both ranges for as long as the stream needs them.
        on.call(call, |backend, stream| unsafe { backend.transfer(transfer, stream) })?;
        card += len;
    }
    Ok(())
}
