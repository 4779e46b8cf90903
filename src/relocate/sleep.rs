//! Saves a tag's chunks, or the whole pool's, and releases them.

use std::sync::Arc;

use super::backup::{check_host_has, with_threads};
use super::checks::{check_can_begin, check_not_imported};
use super::cuts::{kept_parts, shared_edges};
use super::moves::{self, Placed, batches, download, put_away};
use super::tags::{Choice, Tags};
use super::wake::restore;
use crate::driver::{Chunk, Contents, HostPart, SavedChunk, TagId};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, HeapGuard};
use crate::small::Drain;
use crate::span::Span;
use crate::stream::{Mark, RawStream, TagState, Timeline, Timeout};

/// What a sleep does with the contents of live memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sleep {
    /// Keeps them in host memory, which is given back on waking.
    KeepContents,
    /// Forgets them. After waking every value is unspecified.
    DiscardContents,
    /// Keeps them in host memory that stays after waking, which makes the next sleep faster. A later
    /// sleep of another kind gives it back.
    KeepContentsAndBackup,
}

/// A chunk, and the parts that it comes back in, each with where its contents go.
struct Leaving {
    chunk: Placed<Chunk>,
    parts: Vec<(Span, Vec<HostPart>)>,
}

/// Releases every chosen chunk that may be replaced, or else none. Nothing may touch their memory
/// until it wakes. The copies go on `spare` only if the driver refuses a new stream.
pub(crate) fn sleep(
    heap: &mut HeapGuard<'_>,
    choice: Choice,
    kind: Sleep,
    spare: &Arc<RawStream>,
) -> Result<()> {
    let device = Arc::clone(&heap.device);
    let awake = |heap: &Heap| -> Vec<_> {
        Tags::chosen(heap, choice).filter(|it| !it.is_asleep() && !device.is_asleep()).collect()
    };
    if !awake(heap).is_empty() {
        check_can_begin(heap)?;
        heap.release_all(Timeout::Never)?;
    }
    heap.wait_for_jobs(|heap| match choice {
        Choice::All => heap.jobs > 0,
        Choice::Tag(_) => {
            Tags::is_any_moving(heap) || awake(heap).iter().any(|it| it.is_changing())
        }
    });
    let tags = awake(heap);
    if tags.is_empty() {
        return Ok(());
    }
    // Lists that other threads have filled meanwhile would hand out blocks with no check.
    heap.drain_some(Drain::All, usize::MAX);
    let leaving = plan(heap, &tags, kind)?;
    let stream = RawStream::create(&device).map_or_else(|_| Arc::clone(spare), Arc::new);
    let pages = tags.iter().flat_map(|tag| Tags::backup(heap, tag.id).pages.clone());
    let pages = pages.filter(|_| kind != Sleep::DiscardContents).collect();

    Tags::while_moving(heap, &tags, |heap| {
        match with_threads(pages, |it| it.prepare(), || move_out(heap, leaving, &stream)) {
            Ok(()) => (true, device.check_owed()),
            Err(error) => {
                // Copies may still be running. If what has left cannot come back, it sleeps.
                _ = heap.job(|| stream.synchronize_before_unmapping());
                (restore(heap, &tags).is_err(), Err(error))
            }
        }
    })
}

/// Lists the chunks of `tags`, and finds host memory for them.
fn plan(heap: &mut Heap, tags: &[Arc<TagState>], kind: Sleep) -> Result<Vec<Leaving>> {
    let mut chunks = moves::on_card(heap);
    chunks.retain(|chunk| tags.iter().any(|tag| tag.id == chunk.tag));
    check_not_imported(heap, &chunks)?;

    let to_keep = |span: Span| if kind == Sleep::DiscardContents { 0 } else { span.len };
    let of = |tag: &Arc<TagState>| (tag.id, chunks.extract_if(.., |it| it.tag == tag.id).collect());
    let by_tag: Vec<(_, Vec<_>)> = tags.iter().map(of).collect();
    let lack = |(tag, chunks): &(_, Vec<Placed<_>>)| {
        let len: usize = chunks.iter().map(|it| to_keep(it.span)).sum();
        len.saturating_sub(Tags::backup(heap, *tag).len())
    };
    check_host_has(by_tag.iter().map(lack).sum())?;

    let (device, granule) = (Arc::clone(&heap.device), heap.settings.granule);
    let (edges, mut leaving) = (shared_edges(&heap.space), Vec::new());
    for (tag, chunks) in by_tag {
        // The pool may compact while a tag sleeps, and cannot cut its chunks then.
        let edges = if tag == TagId::NONE { &[] } else { &edges[..] };
        let cut: Vec<_> =
            chunks.iter().map(|it| kept_parts(it.span, edges, &[], granule)).collect();
        let lens: Vec<_> = cut.iter().flatten().map(|&part| to_keep(part)).collect();
        let backup = Tags::backup(heap, tag);
        let mut on_host = backup.divide(&device, &lens)?.into_iter();
        backup.is_kept = kind == Sleep::KeepContentsAndBackup;
        for (chunk, parts) in chunks.into_iter().zip(cut) {
            leaving.push(Leaving { chunk, parts: parts.into_iter().zip(&mut on_host).collect() });
        }
    }
    Ok(leaving)
}

/// Releases each batch of chunks while the next is being copied.
fn move_out(heap: &mut HeapGuard<'_>, all: Vec<Leaving>, stream: &Arc<RawStream>) -> Result<()> {
    // Only now can no other thread give a tag memory that has work queued on it.
    heap.job(|| stream.device.synchronize())?;
    let timeline = Arc::new(Timeline::new(&heap.device, Some(Arc::clone(stream)), 0));
    let mut previous = None;
    for batch in batches(all, |it| it.chunk.span.len) {
        let copied = heap.job(|| {
            let mut mark = None;
            for (span, to) in batch.iter().flat_map(|it| &it.parts).filter(|it| !it.1.is_empty()) {
                // SAFETY: the heap keeps a moving tag's chunks and backup, and `sleep` waits after a failure.
                unsafe { download(stream, span.start, to) }?;
                mark = Some(timeline.mark());
            }
            mark.map(|mark| timeline.fence(mark.epoch).map(|_| mark)).transpose()
        })?;
        previous.replace((batch, copied)).map_or(Ok(()), |it| release(heap, it))?;
    }
    previous.map_or(Ok(()), |it| release(heap, it))
}

fn release(heap: &mut HeapGuard<'_>, (batch, copied): (Vec<Leaving>, Option<Mark>)) -> Result<()> {
    if !heap.job(|| copied.map_or(Ok(true), |it| it.wait_on_host(Timeout::Never)))? {
        let message = "a capture has begun on the pool's stream during a sleep";
        return Err(Error::new(ErrorKind::Capturing, message));
    }
    for Leaving { chunk, parts } in batch {
        if parts.len() > 1 {
            heap.space.chunks_mut().remove(chunk.span);
            parts.iter().for_each(|&(part, _)| heap.space.chunks_mut().add(&[part]));
        }
        let save = |(part, to): (Span, _)| {
            SavedChunk::new(&heap.device, part.len, chunk.tag, Contents::OnHost(to))
        };
        let saved: Vec<_> = parts.into_iter().map(save).collect();
        put_away(heap, chunk, &saved);
    }
    Ok(())
}
