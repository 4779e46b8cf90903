//! Brings a tag's chunks back, or the whole pool's, at the same addresses.

use std::sync::Arc;

use super::moves::{self, Placed, batches, bring_back, put_away, upload};
use super::tags::{Choice, Tags};
use crate::driver::{SavedChunk, TagId};
use crate::error::Result;
use crate::heap::{Heap, HeapGuard};
use crate::stream::{RawStream, TagState, Timeout};

/// What waking would take from the card. `None` if all that was chosen is awake.
pub(crate) fn lack(heap: &mut HeapGuard<'_>, choice: Choice) -> Result<Option<usize>> {
    heap.release_garbage(Timeout::Brief)?;
    let tags = sleeping(heap, choice);
    Ok((!tags.is_empty()).then(|| total(&saved_of(heap, &tags))))
}

/// Brings every chosen chunk back, or else none.
pub(crate) fn wake(heap: &mut HeapGuard<'_>, choice: Choice) -> Result<()> {
    // A job that fails while the pool sleeps may leave more chunks to bring back.
    heap.wait_for_jobs(|heap| {
        Tags::is_any_moving(heap) || heap.device.is_asleep() && heap.jobs > 0
    });
    let tags = sleeping(heap, choice);
    if tags.is_empty() {
        return Ok(());
    }
    Tags::while_moving(heap, &tags, |heap| {
        let outcome = restore(heap, &tags);
        (outcome.is_err(), outcome)
    })
}

/// Nothing can work without the memory that has no tag, so that wakes with any tag.
fn sleeping(heap: &Heap, choice: Choice) -> Vec<Arc<TagState>> {
    let untagged = Tags::chosen(heap, Choice::Tag(TagId::NONE)).filter(|_| heap.device.is_asleep());
    let tags = Tags::chosen(heap, choice).filter(|tag| tag.id != TagId::NONE && tag.is_asleep());
    untagged.chain(tags).collect()
}

fn saved_of(heap: &Heap, tags: &[Arc<TagState>]) -> Vec<Placed<SavedChunk>> {
    let mut saved = moves::saved(heap);
    saved.retain(|it| tags.iter().any(|tag| tag.id == it.chunk.tag));
    saved
}

fn total(saved: &[Placed<SavedChunk>]) -> usize {
    saved.iter().map(|it| it.chunk.lack()).sum()
}

/// Maps each batch of the chunks of `tags` while the last is being filled. The tags are moving.
pub(super) fn restore(heap: &mut HeapGuard<'_>, tags: &[Arc<TagState>]) -> Result<()> {
    let saved = saved_of(heap, tags);
    if saved.is_empty() {
        return Ok(());
    }
    heap.budget.check_room(total(&saved))?;
    // The pool's own stream could be busy by now, or in a capture.
    let stream = RawStream::create(&heap.device)?;
    let (mut lack, mut back) = (total(&saved), Vec::new());
    let queued = batches(saved, |it| it.span.len).try_for_each(|batch| {
        let chunks = bring_back(heap, &batch)?;
        lack -= total(&batch);
        // SAFETY: the heap keeps a moving tag's chunks and backup, and the wait below comes in any case.
        let fill = || batch.iter().try_for_each(|it| unsafe { upload(&stream, it) });
        let queued = heap.job_with_room(lack, fill);
        back.extend(chunks.into_iter().zip(batch));
        queued
    });
    let outcome = queued.and(heap.job(|| stream.synchronize_before_unmapping()));
    if outcome.is_err() {
        back.into_iter().for_each(|(chunk, saved)| put_away(heap, chunk, [&saved.chunk]));
    }
    outcome
}
