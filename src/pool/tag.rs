//! Names for parts of a pool's memory, each of which can sleep by itself.

use std::fmt;
use std::sync::Arc;

use super::handle::Pool;
use crate::alloc::Stream;
use crate::bytes::Bytes;
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::relocate::{Choice, Sleep, Tags};
use crate::small::Tally;
use crate::stream::TagState;

/// Part of a pool's memory that can sleep while the rest goes on working. Made by [`Pool::tag`].
///
/// Whatever is allocated through the tag's form of a [`stream`](Self::stream) has the tag: buffers,
/// vectors, arenas, reservations, and blocks of a [graph](crate::GraphMemory). Tags share the pool's
/// limit and its free memory, and the promise holds across them.
///
/// ```
/// # use vmpool::{ErrorKind, Pool, Sleep, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
/// let tag = pool.tag("weights")?;
/// let weights = tag.stream(pool.stream())?.alloc_from(&[1_u32, 2, 3])?;
/// // SAFETY: no kernel touches the weights until they wake.
/// unsafe { tag.sleep(Sleep::KeepContents) }?;
/// assert_eq!(weights.to_vec().unwrap_err().kind(), ErrorKind::Asleep);
/// let other = pool.stream().alloc::<u8>(64 << 20)?;
/// tag.wake()?;
/// assert_eq!(weights.to_vec()?, [1, 2, 3]);
/// # Ok::<(), vmpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Tag {
    pool: Pool,
    state: Arc<TagState>,
}

/// Where one tag's memory is, in bytes. See [`Pool::tags`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagStats {
    /// What was given to [`Pool::tag`].
    pub name: String,
    /// Whether it must be [woken](Tag::wake) before it is used.
    pub is_asleep: bool,
    /// Its part of [`Stats::live`](crate::Stats::live), asleep or not.
    pub live: usize,
    /// Its part of [`Stats::asleep`](crate::Stats::asleep): what waking it would take.
    pub asleep: usize,
    /// The host memory that keeps its contents, or is kept for its next sleep.
    pub backup: usize,
}

impl Pool {
    /// The tag of that name, which is made if the pool has none. A name has from 1 to 64 bytes, and no
    /// control character. Only a pool that can [sleep](Self::sleep) has tags.
    pub fn tag(&self, name: &str) -> Result<Tag> {
        let state = Tags::open(&mut *self.shared().heap.enter()?, name)?;
        Ok(Tag { pool: self.clone(), state })
    }

    /// Every tag that the pool has had, the oldest first. In a forked child there are none.
    pub fn tags(&self) -> Vec<TagStats> {
        self.shared().heap.enter().map(|heap| TagStats::all(&heap)).unwrap_or_default()
    }
}

impl Tag {
    /// `stream`, in a form whose allocations have this tag. Work goes on the same driver stream.
    ///
    /// Keep the result, or a clone, for as long as you allocate: its caches go with the last of them.
    pub fn stream(&self, stream: &Stream) -> Result<Stream> {
        if !Arc::ptr_eq(&stream.state().shared, self.pool.shared()) {
            return Err(Error::invalid("the stream belongs to another pool"));
        }
        stream.under(&self.state)
    }

    /// As [`Pool::sleep`], for this tag's memory alone. It [trims](Pool::trim) the pool too.
    ///
    /// Other threads may go on using the rest of the pool meanwhile.
    ///
    /// # Safety
    /// From this call until the tag wakes, nothing may queue or run work on its memory. No stream in
    /// the context may be in a capture during the call. A registration of the tag's memory, as with
    /// NCCL or a network card, must not be used afterwards.
    pub unsafe fn sleep(&self, contents: Sleep) -> Result<usize> {
        self.pool.sleep_chosen(Choice::Tag(self.state.id), contents)
    }

    /// Maps memory under the tag's blocks again. If it cannot have all of that, it takes none and
    /// sleeps on. If the whole pool is asleep, the memory with no tag wakes too.
    pub fn wake(&self) -> Result<()> {
        self.pool.wake_chosen(Choice::Tag(self.state.id))
    }

    /// Whether it must be [woken](Self::wake) before it is used.
    pub fn is_asleep(&self) -> bool {
        self.state.is_asleep() || self.pool.is_asleep()
    }
}

impl TagStats {
    pub(crate) fn all(heap: &Heap) -> Vec<Self> {
        let describe = |(tag, backup, asleep): (&TagState, _, _)| {
            let records = heap.streams.tagged.iter().filter_map(|owner| heap.streams.get(owner));
            let (mut large, mut small) = (0, Tally::default());
            for record in records.filter(|it| it.tag.as_ref().is_some_and(|it| it.id == tag.id)) {
                large += record.live;
                record.cache().tally(&mut small);
            }
            let is_asleep = tag.is_asleep() || heap.device.is_asleep();
            Self { name: tag.name.clone(), is_asleep, live: large + small.live, asleep, backup }
        };
        Tags::named(heap).map(describe).collect()
    }
}

/// One line.
impl fmt::Display for TagStats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tag {:?}: {} live", self.name, Bytes(self.live))?;
        if self.is_asleep {
            write!(f, ", {} asleep", Bytes(self.asleep))?;
        }
        if self.backup > 0 {
            write!(f, ", {} of backup in host memory", Bytes(self.backup))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tag").field(&self.state.name).finish()
    }
}
