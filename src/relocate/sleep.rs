//! Saves chunks, releases them, and brings them back at the same addresses.

use std::collections::HashMap;
use std::sync::Arc;

use crate::driver::{Address, Call, Chunk, Discards, Mapping, Purpose, Source};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Feature, FeatureId, Heap, HeapGuard};
use crate::ipc;
use crate::observe::explain;
use crate::span::Span;
use crate::stream::{RawStream, Timeout};

/// The chunks that are to come back, while the pool is asleep.
#[derive(Default)]
struct Saved(Vec<SavedChunk>);

impl Feature<Heap> for Saved {
    const ID: FeatureId = FeatureId::Sleep;
}

pub(crate) struct SavedChunk {
    pub len: usize,
    /// Everywhere that it was mapped.
    pub places: Vec<Address>,
    pub contents: Contents,
}

pub(crate) enum Contents {
    Discarded,
    OnHost(Vec<u8>),
    /// Already in the chunk that is to be mapped.
    OnCard(Arc<Chunk>),
}

/// Releases every chunk that may be replaced, or else none. Nothing may touch the pool's memory until
/// it wakes.
pub(crate) fn sleep(
    heap: &mut HeapGuard<'_>,
    stream: &RawStream,
    keeps_contents: bool,
) -> Result<()> {
    if !come_to_rest(heap)? {
        return Ok(());
    }
    let describe = |spans: Vec<Span>| {
        let contents = keeps_contents.then(|| download(spans[0], stream)).transpose()?;
        let (len, places) = (spans[0].len, spans.iter().map(|span| span.start).collect());
        Ok(SavedChunk { len, places, contents: contents.unwrap_or(Contents::Discarded) })
    };
    let saved = places(heap).into_values().map(describe).collect::<Result<_>>()?;
    fall_asleep(heap, saved);
    let all = movable(heap).map(|mapping| mapping.span).collect();
    drop(heap.pages.remove(Discards::unmap(all)));
    heap.device.check_owed()
}

/// Refuses all use of the pool until waking has mapped `chunks`. The caller unmaps their places.
pub(crate) fn fall_asleep(heap: &mut Heap, chunks: Vec<SavedChunk>) {
    save(heap, chunks);
    heap.device.set_asleep(true);
}

/// Keeps `chunks` for [`wake_on`], with nothing that other threads could see.
pub(super) fn save(heap: &mut Heap, chunks: Vec<SavedChunk>) {
    heap.features.get_mut::<Saved>().0.extend(chunks);
}

/// Waits until no work is queued anywhere and no job is under way, and releases all that is wholly
/// free. False if the pool is asleep.
pub(super) fn come_to_rest(heap: &mut HeapGuard<'_>) -> Result<bool> {
    heap.settings.check_can_move()?;
    let device = Arc::clone(&heap.device);
    if device.is_asleep() {
        return Ok(false);
    }
    check_not_imported(heap)?;
    if heap.streams.is_any_capturing()? {
        return Err(Error::new(ErrorKind::Capturing, "cannot compact or sleep during a capture"));
    }
    heap.unlocked(|| device.synchronize())?;
    heap.release_all(Timeout::Never)?;
    heap.wait_for_jobs(|heap| heap.jobs > 0);
    check_not_imported(heap)?;
    Ok(!device.is_asleep())
}

fn check_not_imported(heap: &Heap) -> Result<()> {
    let count = ipc::imported(heap).count();
    let message = || format!("cannot compact or sleep while importers have blocks ({count})");
    if count == 0 { Ok(()) } else { Err(Error::new(ErrorKind::Exported, message())) }
}

/// Overflow takes nothing from the card, and others may have registered a dedicated block's chunk.
fn movable(heap: &Heap) -> impl Iterator<Item = &Mapping> {
    heap.pages.all().filter(|mapping| !mapping.is_overflow() && !mapping.is_dedicated())
}

/// Everywhere that each chunk that may be replaced is mapped.
pub(super) fn places(heap: &Heap) -> HashMap<*const Chunk, Vec<Span>> {
    let mut places: HashMap<_, Vec<_>> = HashMap::new();
    for (chunk, span) in movable(heap).filter_map(|it| Some((it.chunk()?, it.span))) {
        places.entry(Arc::as_ptr(chunk)).or_default().push(span);
    }
    places
}

/// Copies what is mapped at `span` to the host.
pub(super) fn download(span: Span, stream: &RawStream) -> Result<Contents> {
    let mut bytes = bytemuck::try_zeroed_vec(span.len).map_err(|()| {
        Error::new(ErrorKind::Unsupported, "the host has too little memory to keep the contents")
    })?;
    stream.call(Call::Download, |backend, stream| {
        // SAFETY: the caller holds the heap, in which `span` is mapped.
        unsafe { backend.download(&mut bytes, span.start, stream) }
    })?;
    Ok(Contents::OnHost(bytes))
}

/// Brings every saved chunk back, or else none.
pub(crate) fn wake(heap: &mut Heap) -> Result<()> {
    if !heap.device.is_asleep() {
        return Ok(());
    }
    let saved = heap.features.get::<Saved>().0.iter();
    let len = saved.filter(|it| !matches!(it.contents, Contents::OnCard(_))).map(|it| it.len).sum();
    // The pool's own stream could be busy by now, or in a capture.
    let stream = heap.budget.check_room(len).and_then(|()| RawStream::create(&heap.device));
    stream.and_then(|stream| wake_on(heap, &stream)).map_err(|error| explain(heap, error, len))
}

/// It asks nothing of the budget: compaction takes back less than it has just given up, even where
/// a lowered limit would refuse that.
pub(super) fn wake_on(heap: &mut Heap, stream: &RawStream) -> Result<()> {
    heap.device.retry_owed()?;
    let mut mappings = Vec::new();
    let mut saved = heap.features.get::<Saved>().0.iter();
    let outcome = saved.try_for_each(|chunk| restore(heap, chunk, stream, &mut mappings));
    // Even after a failure, uploads must be over before their chunks go.
    outcome.and(stream.synchronize_before_unmapping())?;
    heap.pages.insert(mappings);
    *heap.features.get_mut() = Saved::default();
    heap.device.set_asleep(false);
    Ok(())
}

/// Maps one chunk wherever it was, and adds those mappings to `mappings`.
fn restore(
    heap: &Heap,
    SavedChunk { len, places, contents }: &SavedChunk,
    stream: &RawStream,
    mappings: &mut Vec<Mapping>,
) -> Result<()> {
    let chunk = match contents {
        Contents::OnCard(chunk) => Arc::clone(chunk),
        _ => Chunk::create(&heap.device, *len, Purpose::General)?,
    };
    let item = |&start| (Span { start, len: *len }, Source::Existing(Arc::clone(&chunk)));
    mappings.extend(heap.pages.batch(places.iter().map(item)).run()?);
    let Contents::OnHost(bytes) = contents else { return Ok(()) };
    // SAFETY: the chunk has just been mapped there, and is as long as `bytes`.
    stream.call(Call::Upload, |b, stream| unsafe { b.upload(places[0], bytes, stream) })
}
