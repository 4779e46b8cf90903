//! The part of an arena that serves one stream: its segments, and how they grow.

use std::sync::{Mutex, OnceLock};

use super::cursor::Cursor;
use crate::alloc::{Block, Fallbacks, Progress, Shape, Stream, StreamUses};
use crate::buffer::View;
use crate::driver::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::span::{Span, UNIT, round_up};
use crate::sync::Unpoisoned;
use crate::tuning::{MAX_SEGMENT, MIN_SEGMENT, OWN_SEGMENT_SHARE};

pub(super) struct Region {
    cursor: Cursor,
    pub stream: Stream,
    /// Where segments come from: `stream`, unless a reservation on another stream pays.
    source: Stream,
    /// The other streams that have used any slice from here since the last reset.
    uses: StreamUses,
    segments: Mutex<Segments>,
    pub next: OnceLock<Box<Self>>,
}

#[derive(Default)]
struct Segments {
    all: Vec<Block>,
    /// How many, from the front, have been used since the last reset.
    used: usize,
}

impl Segments {
    fn bytes(&self) -> usize {
        self.all.iter().map(|segment| segment.bytes).sum()
    }
}

fn span_of(segment: &Block) -> Span {
    Span { start: segment.address, len: segment.bytes }
}

impl Region {
    pub fn new(stream: &Stream, source: &Stream) -> Self {
        let (cursor, uses, segments, next) = Default::default();
        Self { cursor, stream: stream.clone(), source: source.clone(), uses, segments, next }
    }

    /// `align` is a power of two, and both figures have passed [`Shape::of`].
    #[inline]
    #[track_caller]
    pub fn take(&self, bytes: usize, align: usize) -> Result<View<'_>> {
        let address = if bytes == 0 {
            0
        } else if let Some(address) = self.cursor.bump(bytes, align) {
            address
        } else {
            self.take_or_make_room(bytes, align)?
        };
        let (stream, tag) = (&self.stream, self.source.state().tag.as_deref());
        Ok(View { address, stream, owner: stream, uses: &self.uses, tag })
    }

    /// Adds a segment of `bytes` for later.
    #[track_caller]
    pub fn stock(&mut self, bytes: usize) -> Result<()> {
        let segment = self.new_segment(Shape::of::<u8>(bytes, 1)?)?;
        self.segments.get_mut().unpoisoned().all.push(segment);
        Ok(())
    }

    /// Whether it is for work on `stream`, with memory that `source` pays for.
    #[inline]
    pub fn serves(&self, stream: &Stream, source: &Stream) -> bool {
        self.stream == *stream && std::ptr::eq(self.source.state(), source.state())
    }

    pub fn capacity(&self) -> usize {
        self.segments.lock().unpoisoned().bytes()
    }

    pub fn is_unused(&mut self) -> bool {
        self.segments.get_mut().unpoisoned().used == 0
    }

    /// Makes this region's stream wait for every other that has used its slices.
    pub fn wait_for_recorded_streams(&self) -> Result<()> {
        self.uses.wait_on_gpu(&self.stream)
    }

    /// Starts again at the first segment. Its stream must have waited for the others that used it.
    pub fn rewind(&mut self) {
        (self.cursor, self.uses) = Default::default();
        let segments = self.segments.get_mut().unpoisoned();
        segments.used = 0;
        // The card may have room by now.
        segments.all.retain(|segment| !segment.is_overflowed());
    }

    /// The pool's callbacks may use this arena, so they run only once its lock is let go.
    #[cold]
    #[track_caller]
    fn take_or_make_room(&self, bytes: usize, align: usize) -> Result<Address> {
        let mut progress = Progress::new();
        loop {
            let error = match self.take_from_next_segment(bytes, align, Fallbacks::none()) {
                Ok(address) => return Ok(address),
                Err(error) => error,
            };
            match self.source.state().make_room(error, &mut progress) {
                Err(error) if error.can_overflow() => {
                    return self.take_from_next_segment(bytes, align, Fallbacks::overflow_only());
                }
                outcome => outcome?,
            }
        }
    }

    #[track_caller]
    fn take_from_next_segment(
        &self,
        bytes: usize,
        align: usize,
        _fallbacks: Fallbacks,
    ) -> Result<Address> {
        self.source.state().shared.born.check()?;
        let segments = &mut *self.segments.lock().unpoisoned();
        // Another thread may have got here first.
        if let Some(address) = self.cursor.bump(bytes, align) {
            return Ok(address);
        }
        // In the order of last time, so that the same requests find the same segments.
        let mut spares = segments.all.iter().enumerate().skip(segments.used);
        let fit = spares.find_map(|(index, it)| Some((index, span_of(it).fit(bytes, align)?)));
        let address = if let Some((index, span)) = fit {
            segments.all[segments.used..=index].rotate_right(1);
            span.start
        } else {
            // The pool can make a large segment of the small ones, and they must not pile up.
            segments.all.truncate(segments.used);
            let segment = self.grow(segments.bytes(), Shape::of::<u8>(bytes, align)?)?;
            segments.all.push(segment);
            segments.all[segments.used].address
        };
        let end = span_of(&segments.all[segments.used]).end();
        segments.used += 1;
        self.cursor.offer(Span::between(address + bytes, end));
        Ok(address)
    }

    /// A segment that starts with room for `request`. Near a limit it settles for less to spare.
    #[track_caller]
    fn grow(&self, capacity: usize, request: Shape) -> Result<Block> {
        let least = round_up(request.bytes, UNIT);
        let ample = capacity.clamp(MIN_SEGMENT, MAX_SEGMENT);
        let mut bytes =
            if least > ample / OWN_SEGMENT_SHARE { least } else { round_up(ample, UNIT) };
        loop {
            match self.new_segment(Shape { bytes, ..request }) {
                Err(error) if error.is_out_of_memory() && bytes > least => {
                    bytes = (bytes / 2 / least).max(1) * least;
                }
                outcome => return outcome,
            }
        }
    }

    #[track_caller]
    fn new_segment(&self, shape: Shape) -> Result<Block> {
        let segment = Block::new(&self.source, shape)?;
        if self.source != self.stream {
            if !self.stream.state().raw.try_wait_on_gpu(&self.source.state().raw)? {
                let message = "an arena cannot grow from a reservation across a capture's edge";
                return Err(Error::new(ErrorKind::Capturing, message));
            }
            segment.uses.add(&self.stream);
        }
        Ok(segment)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.source.state().shared.born.is_current() {
            return;
        }
        let Segments { all, used } = self.segments.get_mut().unpoisoned();
        all[..*used].iter().for_each(|segment| segment.uses.add_all(&self.uses));
    }
}
