//! Takes chunks away and brings them back at the same addresses.
//!
//! The books do not change meanwhile, so blocks can be freed while the heap sleeps. Compaction is
//! built from the same two steps. Both keep the lock, as nothing may use the heap's memory anyway.

use std::collections::HashMap;
use std::sync::Arc;

use super::lock::HeapGuard;
use super::state::{Contents, Heap, SavedChunk};
use crate::driver::{Call, Chunk, Discards, Mapping, Purpose, Source};
use crate::error::{Error, ErrorKind, Result};
use crate::span::Span;
use crate::stream::{RawStream, Timeout};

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

impl HeapGuard<'_> {
    /// Releases every chunk on the card, or else none. Nothing may touch the heap's memory until it
    /// wakes.
    pub fn sleep(&mut self, keep_contents: bool) -> Result<()> {
        if !self.come_to_rest()? {
            return Ok(());
        }
        let stream = Arc::clone(&self.own_stream);
        let save = |spans: Vec<Span>| {
            let contents = keep_contents.then(|| download(spans[0], &stream)).transpose()?;
            let (len, places) = (spans[0].len, spans.iter().map(|span| span.start).collect());
            Ok(SavedChunk { len, places, contents: contents.unwrap_or(Contents::Discarded) })
        };
        self.asleep = Some(self.places().into_values().map(save).collect::<Result<_>>()?);
        let unmap = self.on_card().map(|mapping| mapping.span).collect();
        drop(self.pages.remove(Discards::unmap(unmap)));
        self.device.check_owed()
    }

    /// Waits until no work is queued anywhere and no job is under way, and releases all that is
    /// wholly free. False if the heap is asleep.
    pub(super) fn come_to_rest(&mut self) -> Result<bool> {
        self.settings.check_can_move()?;
        if self.asleep.is_some() {
            return Ok(false);
        }
        self.check_no_exports()?;
        if self.is_any_capturing()? {
            let message = "cannot compact or sleep during a capture";
            return Err(Error::new(ErrorKind::Capturing, message));
        }
        let device = Arc::clone(&self.device);
        self.unlocked(|| device.synchronize())?;
        self.release_all(Timeout::Never)?;
        self.wait_for_jobs(|heap| heap.jobs > 0);
        self.check_no_exports()?;
        Ok(self.asleep.is_none())
    }
}

impl Heap {
    /// Whether a stream that the pool may still touch is in a capture.
    pub(super) fn is_any_capturing(&self) -> Result<bool> {
        let mut streams = self.streams.iter().filter_map(|record| record.raw.as_ref());
        streams.try_fold(false, |any, raw| Ok(any || raw.is_capturing()?))
    }

    /// Overflow takes nothing from the card, and so stays where it is.
    fn on_card(&self) -> impl Iterator<Item = &Mapping> {
        self.pages.all().filter(|mapping| !mapping.is_overflow())
    }

    /// Everywhere that each chunk on the card is mapped.
    pub(super) fn places(&self) -> HashMap<*const Chunk, Vec<Span>> {
        let mut places: HashMap<_, Vec<_>> = HashMap::new();
        for (chunk, span) in self.on_card().filter_map(|it| Some((it.chunk()?, it.span))) {
            places.entry(Arc::as_ptr(chunk)).or_default().push(span);
        }
        places
    }

    /// The memory that waking takes.
    pub fn bytes_to_wake(&self) -> usize {
        let saved = self.asleep.iter().flatten();
        saved.filter(|it| !matches!(it.contents, Contents::OnCard(_))).map(|it| it.len).sum()
    }

    /// Brings every saved chunk back, or else none.
    pub fn wake(&mut self) -> Result<()> {
        self.budget.check_room(self.bytes_to_wake())?;
        // The pool's own stream could be busy by now, or in a capture.
        let stream = self.asleep.is_some().then(|| RawStream::create(&self.device)).transpose()?;
        stream.map_or(Ok(()), |stream| self.wake_on(&stream))
    }

    /// It asks nothing of the budget: compaction takes back less than it has just given up, even
    /// where a lowered limit would refuse that.
    pub(super) fn wake_on(&mut self, stream: &RawStream) -> Result<()> {
        self.device.retry_owed()?;
        let mut mappings = Vec::new();
        let mut saved = self.asleep.iter().flatten();
        let outcome = saved.try_for_each(|it| self.restore(it, stream, &mut mappings));
        // Even after a failure, uploads must be over before their chunks go.
        outcome.and(stream.synchronize_before_unmapping())?;
        self.pages.insert(mappings);
        self.asleep = None;
        Ok(())
    }

    /// Maps one chunk wherever it was, and adds those mappings to `mappings`.
    fn restore(
        &self,
        SavedChunk { len, places, contents }: &SavedChunk,
        stream: &RawStream,
        mappings: &mut Vec<Mapping>,
    ) -> Result<()> {
        let chunk = match contents {
            Contents::OnCard(chunk) => Arc::clone(chunk),
            // Any of them might have been a block's own.
            _ => Chunk::create(&self.device, *len, Purpose::Dedicated)?,
        };
        let item = |&start| (Span { start, len: *len }, Source::Existing(Arc::clone(&chunk)));
        mappings.extend(self.pages.batch(places.iter().map(item)).run()?);
        let Contents::OnHost(bytes) = contents else { return Ok(()) };
        // SAFETY: the chunk has just been mapped there, and is as long as `bytes`.
        stream.call(Call::Upload, |b, stream| unsafe { b.upload(places[0], bytes, stream) })
    }
}
