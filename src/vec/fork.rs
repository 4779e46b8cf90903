//! Vectors that have chunks in common, and the copy that comes before a write to one.

use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use super::DeviceVec;
use super::mapped::Growth;
use crate::alloc::{Block, Fallbacks};
use crate::buffer::View;
use crate::error::{Error, ErrorKind, Result};
use crate::span::{Span, round_down};
use crate::tuning::FORK_COPY_SHARE;

impl<T: Pod> DeviceVec<T> {
    /// As [`try_clone`](Self::try_clone), but the two vectors share the whole granules of their
    /// elements, and only the rest is copied. They grow apart, and can be dropped in any order.
    /// Shared bytes count once in the statistics and against the limit, but traces and
    /// [`live_blocks`](crate::Pool::live_blocks) show each fork at its full capacity.
    ///
    /// A safe write to a shared part [copies](Self::unshare) it first, in whole chunks. So does
    /// taking a writable view: `as_mut_slice`, `split_at_mut`, `chunks_mut`, `on`, `into_buffer`
    /// and `&mut vec` as a kernel's argument copy all that is shared. A kernel that is given a bare
    /// address may read anything, but may write only from the length at the last fork on.
    ///
    /// A vector of less than a granule, or one that has not grown by mapping, is simply cloned.
    /// Forking any other fails in a capture, and may wait in two cases:
    ///
    /// - If the elements end far inside a large chunk, that chunk is first split in two, which
    ///   waits for the stream. Granules of up to 1/128 of the length are copied instead.
    /// - If queued work still uses more than 1,024 dropped forks, it waits for that work.
    ///
    /// ```
    /// # use vmpool::{DeviceVec, Pool, testing::HostCard};
    /// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
    /// let mut prompt = DeviceVec::new(pool.stream());
    /// prompt.resize(8 << 20, 1_u8)?;
    /// let mut reply = prompt.fork()?;
    /// reply.push(2)?;
    /// assert_eq!((reply.shared_bytes(), reply.held_bytes()), (8 << 20, 2 << 20));
    /// reply.set(0, 3)?;
    /// assert_eq!((prompt.get(0)?, reply.get(0)?), (1, 3));
    /// # Ok::<(), vmpool::Error>(())
    /// ```
    #[track_caller]
    pub fn fork(&mut self) -> Result<Self> {
        let bytes = self.len * size_of::<T>();
        let whole = round_down(bytes, self.stream().state().shared.settings.granule);
        if whole == 0 || !self.block.is_growable() {
            return self.try_clone();
        }
        self.check_can_remap()?;
        let across = self.block.chunk_across(whole);
        let mut shared = across.start;
        if whole - shared > bytes / FORK_COPY_SHARE {
            let _fallbacks = Fallbacks::none();
            match self.replace(across, &[whole - shared, across.len]) {
                Err(error) if error.is_out_of_memory() => {}
                outcome => shared = outcome.map(|()| whole)?,
            }
        }
        let max_len = self.max_capacity.map(|max| max * size_of::<T>());
        self.block.uses.wait_on_gpu(self.stream())?;
        self.shared_end = self.shared_end.max(shared);
        let block = self.block.fork(shared, Self::bare_growth(bytes, max_len))?;

        let mut fork = Self { shared_end: shared, ..Self::around(block, self.max_capacity) };
        fork.reserve_exact(self.len)?;
        fork.view().offset(shared).copy_from(self.view().offset(shared), bytes - shared)?;
        fork.len = self.len;
        Ok(fork)
    }

    /// Gives the vector its own copy of each chunk in `range` that a [fork](Self::fork) shares, at
    /// the same address. If there is one, it waits for the stream, and fails in a capture.
    ///
    /// Every safe write does this itself. Call it before a kernel writes through a bare address.
    #[track_caller]
    pub fn unshare(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let part = self.slice(range)?;
        let start = part.view().address - self.block.address;
        self.own_bytes(Span { start, len: part.len() * size_of::<T>() })
    }

    /// As [`unshare`](Self::unshare), for any elements within the capacity.
    #[inline]
    #[track_caller]
    pub(super) fn own(&mut self, range: Range<usize>) -> Result<()> {
        self.own_bytes(Span::between(range.start * size_of::<T>(), range.end * size_of::<T>()))
    }

    /// Puts new chunks with the same contents in the place of the whole ones at `old`. They end at
    /// each of `ends`, counted from its start. If the last falls short, so will the block.
    #[track_caller]
    pub(super) fn replace(&mut self, old: Span, ends: &[usize]) -> Result<()> {
        self.check_can_remap()?;
        let mut new = Block::growable(self.stream(), Self::bare_growth(0, Some(2 * old.len)))?;
        for &len in ends {
            let span = new.extend(Self::bare_growth(len, Some(2 * old.len)))?;
            new.commit(span);
        }
        self.block.uses.wait_on_gpu(self.stream())?;
        View::of(&new).copy_from(self.view().offset(old.start), new.bytes)?;
        self.stream().synchronize()?;
        self.block.exchange(old, new)
    }

    #[inline]
    #[track_caller]
    fn own_bytes(&mut self, place: Span) -> Result<()> {
        if place.len > 0 && place.start < self.shared_end {
            while let Some(shared) = self.block.first_shared(place) {
                self.replace(shared, &[shared.len])?;
            }
            // Finding the end takes a look at every chunk, so it waits until the last is written to.
            if place.end() + self.granule() > self.shared_end {
                self.shared_end = self.block.shared_part().end;
            }
        }
        Ok(())
    }

    /// For a block that starts with no memory of its own.
    fn bare_growth(len: usize, max_len: Option<usize>) -> Growth {
        Growth { len, align: align_of::<T>(), max_len, rank: u64::MAX, adopts: false }
    }

    fn check_can_remap(&self) -> Result<()> {
        let stream = self.stream();
        stream.admit(stream)?;
        if stream.state().is_in_capture()? {
            let message = "a capture cannot fork a vector, or write to what a fork shares";
            return Err(Error::new(ErrorKind::Capturing, message));
        }
        Ok(())
    }
}
