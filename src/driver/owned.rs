//! Address ranges and chunks, which give themselves back to the driver.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use super::backend::{Call, ChunkHandle, Code, Purpose, Stretch};
use super::device::{Device, Undo};
use crate::error::{Error, ErrorKind, Result};
use crate::span::Span;
use crate::sync::Unpoisoned;

/// Reads the driver's out-of-memory code as a shortage of `kind`.
pub(super) fn short_of(kind: ErrorKind) -> impl Fn(Error) -> Error {
    move |error| match error.code() {
        Some(Code::OUT_OF_MEMORY) => Error::out_of_memory(kind, 0),
        _ => error,
    }
}

/// Reserved addresses.
pub(crate) struct AddressRange {
    pub span: Span,
    device: Arc<Device>,
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        // SAFETY: this is the one owner, and it is going away.
        unsafe { self.device.undo(Undo::Unreserve(self.span.start, self.span.len)) }
    }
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
        Ok(Self { span: Span { start, len }, device: Arc::clone(device) })
    }
}

/// Physical memory, which maps whole or not at all.
pub(crate) struct Chunk {
    pub(super) handle: ChunkHandle,
    pub len: usize,
    /// `None` for another process's.
    pub(super) purpose: Option<Purpose>,
    pub(super) device: Arc<Device>,
    /// Held from a map of the chunk until that mapping is given access, and through an unmap. If
    /// an unmap at another address comes between the two, the driver (580) can lose track of an
    /// RDMA-capable chunk, and then refuses ever to map it again.
    pub(super) mapping: Mutex<()>,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let undo = match self.purpose {
            Some(Purpose::Overflow) => Undo::ReleaseOverflow(self.handle, self.len),
            Some(_) => Undo::Release(self.handle, self.len),
            None => Undo::Release(self.handle, 0),
        };
        // SAFETY: this is the one owner, and it is going away.
        unsafe { self.device.undo(undo) }
    }
}

impl Chunk {
    fn new(
        device: &Arc<Device>,
        handle: ChunkHandle,
        len: usize,
        purpose: Option<Purpose>,
    ) -> Arc<Self> {
        Arc::new(Self {
            handle,
            len,
            purpose,
            device: Arc::clone(device),
            mapping: Mutex::default(),
        })
    }

    pub fn create(device: &Arc<Device>, len: usize, purpose: Purpose) -> Result<Arc<Self>> {
        let created = device.call(Call::Create, |backend| backend.create(len, purpose));
        let handle = if purpose == Purpose::Overflow {
            // A host that is full stays the driver's error, as nothing on the card would help.
            created.inspect(|_| device.add_overflow(len))?
        } else {
            created.inspect(|_| device.hold(len)).map_err(short_of(ErrorKind::CardFull))?
        };
        Ok(Self::new(device, handle, len, Some(purpose)))
    }

    /// Whether it serves one block, is never replaced, and is released when that is freed.
    pub fn is_dedicated(&self) -> bool {
        self.purpose == Some(Purpose::Dedicated)
    }

    /// Another process's chunk, which does not count as held.
    pub fn import(device: &Arc<Device>, file: BorrowedFd<'_>, at: Stretch) -> Result<Arc<Self>> {
        let handle = (device.call(Call::Import, |backend| backend.import(file, at)))
            .map_err(short_of(ErrorKind::CardFull))?;
        Ok(Self::new(device, handle, at.len, None))
    }

    /// What another process needs to [`import`](Self::import) it.
    pub fn export(&self) -> Result<(OwnedFd, Stretch)> {
        // SAFETY: the handle is ours.
        let export = self.device.call(Call::Export, |b| unsafe { b.export(self.handle) });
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
