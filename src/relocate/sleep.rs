//! Saves a tag's chunks, or the whole pool's, and releases them.

use std::sync::Arc;

use super::backup::{check_host_has, with_threads};
use super::moves::{self, Placed, batches, download, put_away};
use super::rest::{check_not_imported, come_to_rest};
use super::tags::{Choice, Tags};
use super::wake::restore;
use crate::driver::{Chunk, Contents, HostPart, SavedChunk};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::{Heap, HeapGuard};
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

/// A chunk, and where its contents go.
type Leaving = (Placed<Chunk>, Vec<HostPart>);

/// Releases every chosen chunk that may be replaced, or else none. Nothing may touch their memory
/// until it wakes. The copies go on `spare` only if the driver refuses a new stream.
pub(crate) fn sleep(
    heap: &mut HeapGuard<'_>,
    choice: Choice,
    kind: Sleep,
    spare: &Arc<RawStream>,
) -> Result<()> {
    let awake = |heap: &Heap| Tags::chosen(heap, choice).filter(|it| !it.is_asleep()).collect();
    if Vec::is_empty(&awake(heap)) || !come_to_rest(heap)? {
        return Ok(());
    }
    let tags = awake(heap);
    let leaving = plan(heap, &tags, kind)?;
    let device = Arc::clone(&heap.device);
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

    let to_keep = |it: &Placed<Chunk>| if kind == Sleep::DiscardContents { 0 } else { it.span.len };
    let of = |tag: &Arc<TagState>| chunks.extract_if(.., |it| it.tag == tag.id).collect();
    let by_tag: Vec<(_, Vec<_>)> = tags.iter().zip(tags.iter().map(of)).collect();
    let lack = |(tag, chunks): &(&Arc<TagState>, Vec<_>)| {
        chunks.iter().map(to_keep).sum::<usize>().saturating_sub(Tags::backup(heap, tag.id).len())
    };
    check_host_has(by_tag.iter().map(lack).sum())?;

    let (device, mut leaving) = (Arc::clone(&heap.device), Vec::new());
    for (tag, chunks) in by_tag {
        let backup = Tags::backup(heap, tag.id);
        let parts = backup.divide(&device, &Vec::from_iter(chunks.iter().map(to_keep)))?;
        backup.is_kept = kind == Sleep::KeepContentsAndBackup;
        leaving.extend(chunks.into_iter().zip(parts));
    }
    Ok(leaving)
}

/// Releases each batch of chunks while the next is being copied.
fn move_out(heap: &mut HeapGuard<'_>, all: Vec<Leaving>, stream: &Arc<RawStream>) -> Result<()> {
    let timeline = Arc::new(Timeline::new(&heap.device, Some(Arc::clone(stream)), 0));
    let mut previous = None;
    for batch in batches(all, |(chunk, _)| chunk.span.len) {
        let copied = heap.job(|| {
            for (chunk, parts) in &batch {
                // SAFETY: the heap keeps a moving tag's chunks and backup, and `sleep` waits after a failure.
                unsafe { download(stream, chunk.span.start, parts) }?;
            }
            let mark = timeline.mark();
            timeline.fence(mark.epoch).map(|_| mark)
        })?;
        previous.replace((batch, copied)).map_or(Ok(()), |it| release(heap, it))?;
    }
    previous.map_or(Ok(()), |it| release(heap, it))
}

fn release(heap: &mut HeapGuard<'_>, (batch, copied): (Vec<Leaving>, Mark)) -> Result<()> {
    if !heap.job(|| copied.wait_on_host(Timeout::Never))? {
        return Err(Error::new(
            ErrorKind::Capturing,
            "a capture has begun on the pool's stream during a sleep",
        ));
    }
    for (chunk, parts) in batch {
        let saved =
            SavedChunk::new(&heap.device, chunk.span.len, chunk.tag, Contents::OnHost(parts));
        put_away(heap, chunk, &saved);
    }
    Ok(())
}
