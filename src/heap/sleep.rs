//! Takes chunks away and brings them back at the same addresses.
//!
//! The books in [`Ranges`](crate::placement::Ranges) do not change meanwhile, so blocks can be
//! freed while the heap sleeps. Compaction is built from the same two steps.

use super::Heap;
use super::chunks::Chunk;
use crate::backend::{Address, Call, Purpose};
use crate::error::{Error, ErrorKind, Result};
use crate::memory;
use crate::placement::Span;
use crate::streams::RawStream;

/// A chunk that is to come back.
pub(super) struct Dormant {
    pub home: Span,
    /// Everywhere that it was mapped.
    pub places: Vec<Address>,
    pub contents: Contents,
}

pub(super) enum Contents {
    Discarded,
    OnHost(Vec<u8>),
    /// Already in the new chunk, which is not mapped anywhere.
    OnCard(Chunk),
}

impl Contents {
    /// Copies what is mapped at `span` to the host.
    pub fn download(span: Span, stream: &RawStream) -> Result<Self> {
        let mut bytes = bytemuck::try_zeroed_vec(span.len).map_err(|()| {
            Error::new(
                ErrorKind::Unsupported,
                "the host has too little memory to keep the contents",
            )
        })?;
        // SAFETY: the caller holds the heap, in which `span` is mapped.
        stream.call(Call::Download, |b, stream| unsafe {
            b.download(&mut bytes, span.start, stream)
        })?;
        Ok(Self::OnHost(bytes))
    }
}

impl Heap {
    pub fn is_asleep(&self) -> bool {
        self.is_asleep
    }

    /// The memory that waking takes.
    pub fn dormant_bytes(&self) -> usize {
        let absent = self.dormant.iter().filter(|it| !matches!(it.contents, Contents::OnCard(_)));
        absent.map(|dormant| dormant.home.len).sum()
    }

    /// Releases every chunk, or else none. Nothing may touch the heap's memory until it wakes.
    pub fn sleep(&mut self, keep_contents: bool) -> Result<()> {
        let stream = RawStream::create(&self.device)?;
        let save = |chunk: &Chunk| {
            let places: Vec<_> = chunk.places().collect();
            let contents = match places.first().filter(|_| keep_contents) {
                Some(&start) => Contents::download(Span { start, len: chunk.home.len }, &stream)?,
                None => Contents::Discarded,
            };
            Ok(Dormant { home: chunk.home, places, contents })
        };
        self.dormant = self.chunks.iter().map(save).collect::<Result<_>>()?;
        for dormant in &self.dormant {
            self.chunks.release(dormant.home);
        }
        (self.is_asleep, self.blurred) = (true, 0);
        self.device.check_owed()
    }

    /// Brings every dormant chunk back, or else none.
    pub fn wake(&mut self) -> Result<()> {
        self.device.retry_owed()?;
        let needed = self.dormant_bytes();
        let stream = (needed > 0).then(|| RawStream::create(&self.device)).transpose()?;
        if needed > 0 {
            self.ensure_room(needed)?;
        }
        let mut dormant = std::mem::take(&mut self.dormant);
        let mut created = Vec::new();
        let outcome =
            dormant.iter_mut().try_for_each(|it| self.revive(it, stream.as_ref(), &mut created));
        // Even after a failure, uploads must be over before their chunks go.
        let finished = stream.map_or(Ok(()), |stream| stream.finish());
        if let Err(error) = outcome.and(finished) {
            for dormant in &mut dormant {
                if let Contents::OnCard(chunk) = &mut dormant.contents {
                    chunk.unmap_all();
                }
            }
            self.dormant = dormant;
            return Err(error);
        }
        let kept = dormant.into_iter().filter_map(|dormant| match dormant.contents {
            Contents::OnCard(chunk) => Some(chunk),
            _ => None,
        });
        created.into_iter().chain(kept).for_each(|chunk| self.chunks.insert(chunk));
        self.is_asleep = false;
        self.reckon();
        Ok(())
    }

    /// Maps one chunk wherever it was. If it has to be created, it goes into `created`.
    fn revive(
        &self,
        dormant: &mut Dormant,
        stream: Option<&RawStream>,
        created: &mut Vec<Chunk>,
    ) -> Result<()> {
        let Dormant { home, places, contents } = dormant;
        let restore = |chunk: &mut Chunk| {
            places.iter().try_for_each(|&start| {
                chunk.map(start)?;
                memory::open(&self.device, Span { start, len: home.len }, &self.peers)
            })
        };
        if let Contents::OnCard(chunk) = contents {
            return restore(chunk);
        }
        // Any of them might have been a block's own.
        let mut chunk = Chunk::create(&self.device, *home, Purpose::Dedicated)?;
        restore(&mut chunk)?;
        created.push(chunk);
        match (contents, stream.zip(places.first())) {
            (Contents::OnHost(bytes), Some((stream, &to))) => {
                // SAFETY: the chunk has just been mapped there, and is as long as `bytes`.
                stream.call(Call::Upload, |backend, stream| unsafe {
                    backend.upload(to, bytes, stream)
                })
            }
            _ => Ok(()),
        }
    }
}
