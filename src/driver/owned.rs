//! Things from the driver that give themselves back, each after all that depends on it.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use super::backend::{Address, Call, ChunkHandle, Code, Purpose, Stretch};
use super::buffer_ids::taking;
use super::device::{Device, Undo};
use crate::error::{Error, ErrorKind, Result};
use crate::span::Span;
use crate::sync::Unpoisoned;

/// Reads the driver's out-of-memory code as a shortage of `kind`.
fn short_of(kind: ErrorKind) -> impl Fn(Error) -> Error {
    move |error| match error.code() {
        Some(Code::OUT_OF_MEMORY) => Error::out_of_memory(kind, 0),
        _ => error,
    }
}

/// Something from the driver, and the call that gives it back.
struct Owned {
    device: Arc<Device>,
    undo: Undo,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the one owner, and it is going away.
        unsafe { self.device.undo(self.undo) }
    }
}

impl Owned {
    fn new(device: &Arc<Device>, undo: Undo) -> Self {
        Self { device: Arc::clone(device), undo }
    }
}

/// Reserved addresses.
pub(crate) struct AddressRange {
    pub span: Span,
    _owned: Owned,
}

impl AddressRange {
    pub fn reserve(device: &Arc<Device>, len: usize, align: usize) -> Result<Self> {
        let start = (device.call(Call::Reserve, |backend| backend.reserve(len, align))).map_err(
            |error| match error.code() {
                // The driver's answer to a range too large to consider.
                Some(Code::INVALID_VALUE) => Error::out_of_memory(ErrorKind::AddressSpace, 0),
                _ => short_of(ErrorKind::AddressSpace)(error),
            },
        )?;
        Ok(Self {
            span: Span { start, len },
            _owned: Owned::new(device, Undo::Unreserve(start, len)),
        })
    }
}

/// Physical memory, which maps whole or not at all.
pub(crate) struct Chunk {
    handle: ChunkHandle,
    pub len: usize,
    /// It serves one block, is never replaced, and goes back to the driver when that is freed.
    pub is_dedicated: bool,
    owned: Owned,
    /// Held from a map of the chunk until that mapping is given access, and through an unmap. If
    /// an unmap at another address comes between the two, the driver (580) can lose track of an
    /// RDMA-capable chunk, and then refuses ever to map it again.
    mapping: Mutex<()>,
}

impl Chunk {
    fn new(device: &Arc<Device>, handle: ChunkHandle, len: usize, undo: Undo) -> Self {
        let (owned, mapping) = (Owned::new(device, undo), Mutex::default());
        Self { handle, len, is_dedicated: false, owned, mapping }
    }

    pub fn create(device: &Arc<Device>, len: usize, purpose: Purpose) -> Result<Arc<Self>> {
        let created = device.call(Call::Create, |backend| backend.create(len, purpose));
        let (handle, undo) = if purpose == Purpose::Overflow {
            // A host that is full stays the driver's error, as nothing on the card would help.
            let handle = created?;
            device.add_overflow(len);
            (handle, Undo::ReleaseOverflow(handle, len))
        } else {
            let handle = created.map_err(short_of(ErrorKind::CardFull))?;
            device.hold(len);
            (handle, Undo::Release(handle, len))
        };
        let is_dedicated = purpose == Purpose::Dedicated;
        Ok(Arc::new(Self { is_dedicated, ..Self::new(device, handle, len, undo) }))
    }

    /// Another process's chunk, which does not count as held.
    pub fn import(device: &Arc<Device>, file: BorrowedFd<'_>, at: Stretch) -> Result<Arc<Self>> {
        let handle = (device.call(Call::Import, |backend| backend.import(file, at)))
            .map_err(short_of(ErrorKind::CardFull))?;
        Ok(Arc::new(Self::new(device, handle, at.len, Undo::Release(handle, 0))))
    }

    /// What another process needs to [`import`](Self::import) it.
    pub fn export(&self) -> Result<(OwnedFd, Stretch)> {
        // SAFETY: the handle is ours.
        let export = self.owned.device.call(Call::Export, |b| unsafe { b.export(self.handle) });
        export.map(|(file, offset)| (file, Stretch { offset, len: self.len }))
    }

    /// Keeps other threads from mapping or unmapping `chunks`. Drop no [`Mapping`] meanwhile.
    pub(super) fn lock_all(mut chunks: Vec<&Self>) -> Vec<MutexGuard<'_, ()>> {
        // In one order for all threads, so that no two wait for each other.
        chunks.sort_unstable_by_key(|&chunk| ptr::from_ref(chunk));
        chunks.dedup_by_key(|&mut chunk| ptr::from_ref(chunk));
        chunks.into_iter().map(|chunk| chunk.mapping.lock().unpoisoned()).collect()
    }
}

/// Memory at one address. A chunk lives for as long as it is mapped anywhere.
pub(crate) struct Mapping {
    pub span: Span,
    backing: Backing,
}

enum Backing {
    Chunk(Arc<Chunk>, #[expect(dead_code, reason = "it is only kept")] Arc<AddressRange>),
    /// Managed memory comes with its one address.
    Managed(Arc<Device>),
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Span { start, len } = self.span;
        let (device, undo) = match &self.backing {
            Backing::Chunk(chunk, _) => (&chunk.owned.device, Undo::Unmap(start, len)),
            Backing::Managed(device) => (device, Undo::FreeManaged(start, len)),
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
        let (device, len) = (&chunk.owned.device, chunk.len);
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

    /// Whether it is host memory that stands in for the card's.
    pub fn is_overflow(&self) -> bool {
        self.chunk().is_some_and(|chunk| matches!(chunk.owned.undo, Undo::ReleaseOverflow(..)))
    }

    pub fn is_dedicated(&self) -> bool {
        self.chunk().is_some_and(|chunk| chunk.is_dedicated)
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
