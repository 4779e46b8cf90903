//! Untyped memory with the stream that works on it, and the copies and fills themselves.

use std::ptr;
use std::sync::Arc;

use bytemuck::Pod;

use crate::alloc::{Block, Stream, StreamUses};
use crate::driver::{Address, Call, Pattern};
use crate::error::{Error, Result};
use crate::span::Span;
use crate::stream::TagState;
use crate::tuning::FILL_SEED;

/// Part of a block. Whoever makes one vouches that the bytes which it is used for are in that
/// block, and that no safe code on the CPU can see them meanwhile.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub address: Address,
    /// Where its work is queued.
    pub stream: &'a Stream,
    /// The stream in whose order the memory will be freed. Any other is recorded in `uses`.
    pub owner: &'a Stream,
    pub uses: &'a StreamUses,
    pub tag: Option<&'a TagState>,
}

impl<'a> View<'a> {
    #[inline]
    pub fn of(block: &'a Block) -> Self {
        let (owner, tag) = (block.stream(), block.state().tag.as_deref());
        Self { address: block.address, stream: owner, owner, uses: &block.uses, tag }
    }

    /// Fails unless work on `stream` may touch the memory now.
    #[inline]
    pub fn admit(self, stream: &Stream) -> Result<()> {
        self.owner.admit(stream)?;
        self.tag.map_or(Ok(()), TagState::check_awake)
    }

    pub fn offset(self, bytes: usize) -> Self {
        Self { address: self.address + bytes, ..self }
    }

    /// Keeps the memory from reuse until `stream`'s work on it is done.
    pub fn record_use(self, stream: &Stream) -> Result<()> {
        self.admit(stream).map(|()| self.add_user(stream))
    }

    pub fn add_user(self, stream: &Stream) {
        let owner = self.owner.state();
        let is_owner = |stream: &Stream| Arc::ptr_eq(&owner.raw, &stream.state().raw);
        // A view on another stream waits only for recorded streams, so the owner must be recorded too.
        if owner.is_cpu() || !is_owner(stream) || !is_owner(self.stream) {
            self.uses.add(stream);
            self.uses.show(&owner.shared.observers, self.address);
        }
    }

    /// Gets `stream` ready to work on the memory: after all that is known to have come before.
    #[inline]
    pub fn lend(self, stream: &Stream) -> Result<()> {
        stream.state().born.check()?;
        stream.state().raw.expect_work()?;
        if self.is_private_to(stream) { self.admit(stream) } else { self.lend_across(stream) }
    }

    /// Whether all work on the memory has been queued on `stream`, which then orders it unaided.
    #[inline]
    fn is_private_to(self, stream: &Stream) -> bool {
        let state = stream.state();
        ptr::eq(state, self.owner.state())
            && ptr::eq(state, self.stream.state())
            && !state.is_cpu()
            && self.uses.is_unused()
    }

    fn lend_across(self, stream: &Stream) -> Result<()> {
        self.record_use(stream)?;
        let (raw, source) = (&stream.state().raw, self.stream.base().state());
        if !raw.try_wait_on_gpu(&source.raw)? {
            // If the source is in a capture, there is still its work from before to wait for.
            source.timeline.wait_on_gpu_for_all(raw, source.raw.settled())?;
        }
        self.uses.try_wait_on_gpu(stream).map(drop)
    }

    /// The same memory, with its work queued on `stream`.
    pub fn on(self, stream: &'a Stream) -> Result<Self> {
        self.record_use(stream)?;
        stream.wait_for(self.stream)?;
        self.uses.try_wait_on_gpu(stream)?;
        Ok(Self { stream, ..self })
    }

    pub fn upload(self, from: &[u8]) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        self.lend(self.stream)?;
        let raw = &self.stream.state().raw;
        // A graph would keep the pointer to `from`, and read it at every replay.
        raw.refuse_in_capture("upload")?;
        // SAFETY: the range is in a block, whose free comes after this work.
        raw.queue(Call::Upload, |backend, stream| unsafe {
            backend.upload(self.address, from, stream)
        })
    }

    pub fn download(self, to: &mut [u8]) -> Result<()> {
        if to.is_empty() {
            return Ok(());
        }
        self.lend(self.stream)?;
        let raw = &self.stream.state().raw;
        raw.refuse_in_capture("download")?;
        // SAFETY: as in `upload`.
        raw.call(Call::Download, |backend, stream| unsafe {
            backend.download(to, self.address, stream)
        })
    }

    /// The two ranges do not overlap.
    pub fn copy_from(self, from: View<'_>, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        self.lend(self.stream)?;
        from.lend(self.stream)?;
        let (to, from) = (self.address, from.address);
        // SAFETY: as in `upload`, for both ranges.
        self.stream
            .state()
            .raw
            .queue(Call::Copy, |b, stream| unsafe { b.copy(to, from, len, stream) })
    }

    /// Makes `moves` of this memory's contents, each of which happens wholly or not at all. If any but
    /// the first fails, the contents are partly moved, and so all later work on them fails too.
    pub fn move_in_steps(self, moves: impl Iterator<Item = Result<()>>) -> Result<()> {
        moves.enumerate().try_for_each(|(done, outcome)| {
            outcome.inspect_err(|cause| {
                if done > 0 {
                    let message =
                        format!("this memory was left partly moved, and is lost: {cause}");
                    self.uses.refuse(Error::new(cause.kind(), message));
                }
            })
        })
    }

    /// Repeats `value` over `len` bytes, which is a multiple of its length.
    pub fn fill(self, value: &[u8], len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        if let Some(pattern) = pattern_of(value, self.address) {
            self.lend(self.stream)?;
            let span = Span { start: self.address, len };
            let step = self.owner.state().shared.fill_step();
            // SAFETY: as in `upload`.
            return unsafe { self.stream.state().raw.fill(span, pattern, step) };
        }
        let mut done = if self.stream.state().raw.is_capturing()? {
            // A capture cannot upload, but it can write the first value a few bytes at a time.
            let step = if (self.address | value.len()).is_multiple_of(4) { 4 } else { 1 };
            for (index, part) in value.chunks(step).enumerate() {
                self.offset(index * step).fill(part, step)?;
            }
            value.len()
        } else {
            let seed = value.repeat(FILL_SEED.min(len).div_ceil(value.len()));
            self.upload(&seed)?;
            seed.len()
        };
        while done < len {
            let more = done.min(len - done);
            self.offset(done).copy_from(self, more)?;
            done += more;
        }
        Ok(())
    }

    pub fn prefetch(self, len: usize, to_card: bool) -> Result<()> {
        self.lend(self.stream)?;
        let raw = &self.stream.state().raw;
        // SAFETY: as in `upload`.
        raw.queue(Call::Prefetch, |b, stream| unsafe {
            b.prefetch(self.address, len, to_card, stream)
        })
    }
}

/// The driver's own pattern that repeats to `value`, if there is one that `address` suits.
fn pattern_of(value: &[u8], address: Address) -> Option<Pattern> {
    fn unit<const N: usize>(value: &[u8], address: Address) -> Option<[u8; N]> {
        let (units @ [first, ..], []) = value.as_chunks() else { return None };
        (address.is_multiple_of(N) && units.iter().all(|unit| unit == first)).then_some(*first)
    }
    (unit(value, address).map(u8::from_ne_bytes).map(Pattern::U8))
        .or_else(|| unit(value, address).map(u32::from_ne_bytes).map(Pattern::U32))
        .or_else(|| unit(value, address).map(u16::from_ne_bytes).map(Pattern::U16))
}

/// Unlike bytemuck's casts, these two take zero-sized types.
pub(crate) fn bytes_of<T: Pod>(values: &[T]) -> &[u8] {
    bytemuck::try_cast_slice(values).unwrap_or_default()
}

pub(crate) fn bytes_of_mut<T: Pod>(values: &mut [T]) -> &mut [u8] {
    bytemuck::try_cast_slice_mut(values).unwrap_or_default()
}

pub(crate) fn zeroed_on_host<T: Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| Error::invalid(format_args!("the host has no room for {len} elements")))
}
