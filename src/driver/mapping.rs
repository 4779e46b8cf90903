//! Memory at one address. A mapping owns its chunk and its addresses, so it goes before either.

use std::sync::Arc;

use super::backend::{Address, Call, Purpose};
use super::buffer_ids::taking;
use super::device::{Device, Undo};
use super::owned::{AddressRange, Chunk, short_of};
use super::saved::SavedChunk;
use crate::error::{ErrorKind, Result};
use crate::span::Span;
use crate::sync::Unpoisoned;

/// A chunk lives for as long as it is mapped anywhere.
pub(crate) struct Mapping {
    pub span: Span,
    backing: Backing,
}

enum Backing {
    Chunk(Arc<Chunk>, #[expect(dead_code, reason = "it is only kept")] Arc<AddressRange>),
    /// Managed memory comes with its one address.
    Managed(Arc<Device>),
    /// Nothing is mapped until the chunk has been brought back.
    Saved(Arc<SavedChunk>),
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Span { start, len } = self.span;
        let (device, undo) = match &self.backing {
            Backing::Chunk(chunk, _) => (&chunk.device, Undo::Unmap(start, len)),
            Backing::Managed(device) => (device, Undo::FreeManaged(start, len)),
            Backing::Saved(_) => return,
        };
        let _lock = self.chunk().map(|chunk| chunk.mapping.lock().unpoisoned());
        // SAFETY: this is the one owner, and it is going away.
        unsafe { device.undo(undo) }
    }
}

impl Mapping {
    /// Maps a chunk at `start`. Nothing can reach it there until [`open`] is called.
    pub(super) fn new(
        chunk: Arc<Chunk>,
        start: Address,
        range: &Arc<AddressRange>,
    ) -> Result<Self> {
        let (device, len) = (&chunk.device, chunk.len);
        // SAFETY: the handle is ours, and mapping never replaces a mapping.
        let map = taking(1, |backend| unsafe { backend.map(start, len, chunk.handle) });
        device.call(Call::Map, map).map_err(short_of(ErrorKind::CardFull))?;
        Ok(Self { span: Span { start, len }, backing: Backing::Chunk(chunk, Arc::clone(range)) })
    }

    pub fn managed(device: &Arc<Device>, len: usize) -> Result<Self> {
        let allocate = taking(1, |backend| backend.allocate_managed(len));
        let start =
            device.call(Call::AllocateManaged, allocate).map_err(short_of(ErrorKind::CardFull))?;
        device.hold(len);
        Ok(Self { span: Span { start, len }, backing: Backing::Managed(Arc::clone(device)) })
    }

    /// Keeps the place at `start` for a chunk that is to come back.
    pub fn place_for(saved: &Arc<SavedChunk>, start: Address) -> Self {
        Self { span: Span { start, len: saved.len }, backing: Backing::Saved(Arc::clone(saved)) }
    }

    pub fn saved(&self) -> Option<&Arc<SavedChunk>> {
        if let Backing::Saved(saved) = &self.backing { Some(saved) } else { None }
    }

    /// Whether it is host memory that stands in for the card's.
    pub fn is_overflow(&self) -> bool {
        self.chunk().is_some_and(|chunk| chunk.purpose == Some(Purpose::Overflow))
    }

    pub fn is_dedicated(&self) -> bool {
        self.chunk().is_some_and(|chunk| chunk.is_dedicated())
    }

    pub fn chunk(&self) -> Option<&Arc<Chunk>> {
        if let Backing::Chunk(chunk, _) = &self.backing { Some(chunk) } else { None }
    }
}

/// Opens a run of this many whole `mappings` to the device and to `peers`.
pub(crate) fn open(device: &Device, run: Span, mappings: usize, peers: &[u32]) -> Result<()> {
    // One ID for each peer is a guess. If it is wrong, the pool seems to have a neighbour.
    let ids = mappings * (1 + peers.len());
    // SAFETY: this only ever adds access, and the driver refuses a run with a hole.
    let set_access = taking(ids, |it| unsafe { it.set_access(run.start, run.len, peers) });
    device.call(Call::SetAccess, set_access).map_err(short_of(ErrorKind::CardFull))
}
