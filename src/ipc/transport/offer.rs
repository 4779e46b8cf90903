//! A block as its importers get it, and the table of those that can be asked for.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rustix::io::{FdFlags, fcntl_setfd};

use super::descriptor::{Descriptor, NoFork};
use super::message::{Answer, Layout, MAX_FILES};
use super::ticket::Name;
use crate::driver::host::Host;
use crate::driver::{Chunk, Device};
use crate::error::{Error, ErrorKind, Result};
use crate::span::Span;
use crate::sync::Unpoisoned;

/// By token. Dropping an offer may lock a heap, so none is dropped under this lock.
pub(super) static OFFERS: Mutex<BTreeMap<Name, Arc<dyn Offer>>> = Mutex::new(BTreeMap::new());

/// A block that importers may ask for.
pub(crate) trait Offer: Send + Sync {
    /// Starts an import, with the chunks that the block has now.
    fn lend(self: Arc<Self>) -> Result<Loan>;
}

/// The chunks that one import has, from its first request until it ends.
pub(crate) struct Loan {
    layout: Layout,
    chunks: Vec<Arc<Chunk>>,
    /// Dropped after the chunks.
    _pin: Box<dyn Send>,
}

/// Starts an import of the block that `token` names, or gives the answer that refuses it.
pub(super) fn lend(token: Name) -> Result<Loan, Answer> {
    let offer = OFFERS.lock().unpoisoned().get(&token).cloned();
    offer.ok_or(Answer::Gone)?.lend().map_err(|error| match error.kind() {
        ErrorKind::Asleep => Answer::Asleep,
        _ => Answer::Gone,
    })
}

/// Fails unless a pool on `device` can export and import.
pub(crate) fn check_support(device: &Device) -> Result<()> {
    let message = "only a pool of device memory can export or import, and only where the driver \
                   shares memory as file descriptors";
    let refusal = || Error::new(ErrorKind::Unsupported, message);
    device.backend().can_export().then_some(()).ok_or_else(refusal)
}

pub(super) fn is_host(device: &Device) -> bool {
    device.backend().downcast::<Host>().is_some()
}

impl Loan {
    /// `block` counts from the first chunk's start. `pin` is kept until the import ends.
    pub fn new(device: &Device, chunks: Vec<Arc<Chunk>>, block: Span, pin: Box<dyn Send>) -> Self {
        let total = chunks.iter().map(|chunk| chunk.len).sum();
        Self { layout: Layout { block, total, is_host: is_host(device) }, chunks, _pin: pin }
    }

    /// Whether the pool will hand the block's memory out again. Otherwise the driver gets it back,
    /// and keeps it from everyone for as long as an importer's kernels could reach it.
    pub(super) fn is_reused(&self) -> bool {
        !self.chunks.iter().all(|chunk| chunk.is_dedicated())
    }

    /// Exports one answer's worth of chunks, from the `first` on.
    pub(super) fn export(&self, first: usize) -> (Answer, Vec<Descriptor>) {
        let export = |chunk: &Arc<Chunk>| {
            let (fd, stretch) = chunk.export()?;
            // The driver does not promise this, and it fails only for a closed descriptor.
            _ = fcntl_setfd(&fd, FdFlags::CLOEXEC);
            Ok((stretch, NoFork::begin().adopt(fd)))
        };
        match self.chunks.iter().skip(first).take(MAX_FILES).map(export).collect::<Result<_>>() {
            Ok((stretches, files)) => (Answer::Chunks(self.layout, stretches), files),
            Err(error) => {
                (Answer::DriverFailed(error.driver_call().map_or(0, |(_, code)| code)), Vec::new())
            }
        }
    }
}
