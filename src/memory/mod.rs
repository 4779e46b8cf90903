//! Owned address ranges, chunks and mappings, so that a step that fails unwinds by `Drop`.
//!
//! None of these drops waits for queued work. The heap drops a mapping only once a fence has
//! passed, or before any caller has seen its address.

mod device;
mod probe;

use std::sync::Arc;

pub(crate) use self::device::{Device, Undo};
pub use self::probe::Probe;
use crate::backend::{Address, Call, ChunkHandle, Code, Purpose};
use crate::error::{Error, ErrorKind, Result};
use crate::placement::Span;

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

/// Reserved addresses. Mappings in them must be dropped first.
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

/// A chunk of physical memory. Its mappings must be dropped first.
pub(crate) struct Physical {
    handle: ChunkHandle,
    len: usize,
    owned: Owned,
}

impl Physical {
    pub fn create(device: &Arc<Device>, len: usize, purpose: Purpose) -> Result<Self> {
        let handle = (device.call(Call::Create, |backend| backend.create(len, purpose)))
            .map_err(short_of(ErrorKind::CardFull))?;
        device.hold(len);
        Ok(Self { handle, len, owned: Owned::new(device, Undo::Release(handle, len)) })
    }

    /// Maps the chunk at `start`. Nothing can reach it there until [`open`] is called.
    ///
    /// `start` must lie in an [`AddressRange`] of the caller's; the driver refuses any other
    /// address, and one that is mapped already.
    pub fn map(&self, start: Address) -> Result<Mapping> {
        let device = &self.owned.device;
        // SAFETY: the handle is ours, and mapping never replaces a mapping.
        (device.call(Call::Map, |backend| unsafe { backend.map(start, self.len, self.handle) }))
            .map_err(short_of(ErrorKind::CardFull))?;
        Ok(Mapping { start, _owned: Owned::new(device, Undo::Unmap(start, self.len)) })
    }
}

/// One chunk at one address.
pub(crate) struct Mapping {
    pub start: Address,
    _owned: Owned,
}

/// Opens a run of whole mappings to the device and to `peers`.
pub(crate) fn open(device: &Device, run: Span, peers: &[u32]) -> Result<()> {
    // SAFETY: this only ever adds access, and the driver refuses a run with a hole.
    (device
        .call(Call::SetAccess, |backend| unsafe { backend.set_access(run.start, run.len, peers) }))
    .map_err(short_of(ErrorKind::CardFull))
}

/// Managed memory, which comes with its one address and cannot be mapped elsewhere.
pub(crate) struct ManagedSlab {
    pub span: Span,
    _owned: Owned,
}

impl ManagedSlab {
    pub fn allocate(device: &Arc<Device>, len: usize) -> Result<Self> {
        let start = (device.call(Call::AllocateManaged, |backend| backend.allocate_managed(len)))
            .map_err(short_of(ErrorKind::CardFull))?;
        device.hold(len);
        let owned = Owned::new(device, Undo::FreeManaged(start, len));
        Ok(Self { span: Span { start, len }, _owned: owned })
    }
}
