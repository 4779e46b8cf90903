//! A pool's tags with their backups, and what becomes of memory that is freed in its sleep.

use std::sync::Arc;

use super::backup::{Backup, with_threads};
use super::moves;
use crate::driver::{HostPages, TagId};
use crate::error::{Error, Result};
use crate::heap::{Feature, FeatureId, Heap, HeapGuard, Reclaim};
use crate::placement::{Piece, Use};
use crate::retry;
use crate::stream::{TagState, Timeout};

/// A name must fit a message to another process.
const MAX_NAME: usize = 64;

/// Fails unless `name` would do for a tag.
pub fn check_tag_name(name: &str) -> Result<()> {
    if (1..=MAX_NAME).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    let rule = format!("from 1 to {MAX_NAME} bytes, and no control character");
    Err(Error::invalid(format_args!("a tag's name has {rule}, unlike {name:?}")))
}

/// Which memory is to sleep or wake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Choice {
    All,
    Tag(TagId),
}

/// By [`TagId`]. The first stands for the memory with no tag, which sleeps only with the whole pool.
pub(crate) struct Tags(Vec<(Arc<TagState>, Backup)>);

impl Default for Tags {
    fn default() -> Self {
        Self(vec![Default::default()])
    }
}

impl Feature<Heap> for Tags {
    const ID: FeatureId = FeatureId::Tags;

    fn has_garbage(heap: &Heap) -> bool {
        heap.streams.has_sleeping_frees
    }

    /// Forgets the sleeping chunks that are wholly free. No work can reach them, so it takes no fence.
    fn reclaim(heap: &mut HeapGuard<'_>, _: Reclaim, _: Timeout) -> Result<()> {
        if !std::mem::take(&mut heap.streams.has_sleeping_frees) {
            return Ok(());
        }
        let Heap { space, streams, .. } = &mut **heap;
        let records = streams.tagged.iter().filter_map(|owner| streams.get(owner));
        // A graph or a reservation needs its free memory back.
        let sleeping = records.filter(|it| it.is_asleep() && !it.is_private);
        let settled = sleeping.filter(|it| it.tag.as_ref().is_some_and(|tag| !tag.is_moving()));
        let free = settled.flat_map(|it| space.ranges.at_least(it.owner, space.chunks.granule()));
        let whole = free.filter_map(|it| Some(Piece { span: space.chunks.whole(it.span)?, ..it }));
        let whole: Vec<_> = whole.filter(|it| it.span.len > 0).collect();
        let ranges = space.ranges.take_all(&whole, Use::Pending);
        heap.release(&ranges);

        // A free must not wait for kernels, as unpinning may. No thread can outlast a context that the
        // pool does not keep, so there the pages stay until the next sleep or wake.
        let mut unused = if heap.device.keeps_context() { Self::shed(heap) } else { Vec::new() };
        if !unused.is_empty() {
            retry::in_background(move || {
                unused.clear();
                true
            });
        }
        Ok(())
    }
}

impl Tags {
    /// The tag of that name, which is made if there is none.
    pub fn open(heap: &mut Heap, name: &str) -> Result<Arc<TagState>> {
        heap.settings.check_can_move()?;
        check_tag_name(name)?;
        let Self(all) = heap.features.get_mut();
        let index = all.iter().position(|(tag, _)| tag.name == name).unwrap_or_else(|| {
            all.push((Arc::new(TagState::new(TagId(all.len()), name)), Backup::default()));
            all.len() - 1
        });
        Ok(Arc::clone(&all[index].0))
    }

    /// Each tag, the oldest first, with the size of its backup and the bytes that waking would take.
    pub fn named(heap: &Heap) -> impl Iterator<Item = (&TagState, usize, usize)> {
        let Self(all) = heap.features.get();
        let mut asleep = vec![0; all.len()];
        if all.len() > 1 && heap.device.sleeping() > 0 {
            moves::saved(heap).iter().for_each(|it| asleep[it.chunk.tag.0] += it.chunk.lack());
        }
        all[1..].iter().map(move |(tag, backup)| (&**tag, backup.len(), asleep[tag.id.0]))
    }

    pub(super) fn chosen(heap: &Heap, choice: Choice) -> impl Iterator<Item = Arc<TagState>> {
        let all = heap.features.get::<Self>().0.iter().map(|(tag, _)| Arc::clone(tag));
        all.filter(move |tag| choice == Choice::All || choice == Choice::Tag(tag.id))
    }

    pub(super) fn is_any_moving(heap: &Heap) -> bool {
        Self::chosen(heap, Choice::All).any(|tag| tag.is_moving())
    }

    pub(super) fn backup(heap: &mut Heap, tag: TagId) -> &mut Backup {
        &mut heap.features.get_mut::<Self>().0[tag.0].1
    }

    /// Runs `step`, which moves the chunks of `tags` and says whether they sleep afterwards. Then it
    /// gives back the host memory that is no longer needed.
    pub(super) fn while_moving<'a>(
        heap: &mut HeapGuard<'a>,
        tags: &[Arc<TagState>],
        step: impl FnOnce(&mut HeapGuard<'a>) -> (bool, Result<()>),
    ) -> Result<()> {
        let is_whole_pool = tags.iter().any(|tag| tag.id == TagId::NONE);
        tags.iter().for_each(|tag| tag.begin_move());
        // Otherwise the flag is left alone, as a failure on another thread may set it meanwhile.
        let set_asleep = |heap: &Heap, it| is_whole_pool.then(|| heap.device.set_asleep(it));
        set_asleep(heap, true);
        let (is_asleep, outcome) = step(heap);
        tags.iter().for_each(|tag| tag.end_move(is_asleep));
        set_asleep(heap, is_asleep);

        // Blocks may have been freed meanwhile.
        heap.streams.has_sleeping_frees |= is_asleep;
        let Heap { space, streams, .. } = &mut **heap;
        streams.tagged.iter().for_each(|owner| space.ranges.offer(owner));
        let unused = Self::shed(heap);
        heap.unlocked(|| with_threads(unused, drop, || ()));
        outcome
    }

    fn shed(heap: &mut Heap) -> Vec<Arc<HostPages>> {
        let all = heap.features.get_mut::<Self>().0.iter_mut();
        all.filter(|(tag, _)| !tag.is_moving()).flat_map(|(_, backup)| backup.shed()).collect()
    }
}
