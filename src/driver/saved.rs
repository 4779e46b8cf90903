//! What is left of a chunk that has been taken from under live addresses, and the host memory that
//! keeps its contents.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};

use super::backend::{Call, Purpose};
use super::device::{Device, Undo};
use super::owned::Chunk;
use crate::error::Result;
use crate::span::Span;

/// The smallest page of any host.
const PAGE: usize = 4096;

/// A tag's number in its pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TagId(pub usize);

impl TagId {
    pub const NONE: Self = Self(0);
}

/// Host memory that only the driver's copies read and write. It comes straight from the kernel, so
/// dropping it makes the process smaller.
pub(crate) struct HostPages {
    pub span: Span,
    /// Set once the pages are there.
    is_pinned: OnceLock<bool>,
    device: Arc<Device>,
}

impl HostPages {
    /// Takes addresses only. `None` if the kernel refuses.
    pub fn new(device: &Arc<Device>, len: usize) -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) }.ok()?;
        // Huge pages are several times faster to get and to pin. A fork would copy pinned pages.
        for advice in [Advice::LinuxHugepage, Advice::LinuxDontFork] {
            // SAFETY: neither changes the contents, and a forked child never touches the pool.
            _ = unsafe { madvise(start, len, advice) };
        }
        let span = Span { start: start.expose_provenance(), len };
        Some(Self { span, is_pinned: OnceLock::new(), device: Arc::clone(device) })
    }

    /// Gets the pages and pins them, or waits for the thread that is doing so. Call it before any
    /// copy. If the driver will not pin them, copies are only slower.
    pub fn prepare(&self) {
        let Span { start, len } = self.span;
        self.is_pinned.get_or_init(|| {
            // The driver would get them too, but on one thread at a time.
            for page in self.span.tiles(PAGE) {
                // SAFETY: the page is ours, and nothing has been copied to it yet.
                unsafe { (page.start as *mut u8).write_volatile(0) };
            }
            // SAFETY: the pages stay mapped until they have been unpinned.
            self.device.call(Call::Pin, |backend| unsafe { backend.pin(start, len) }).is_ok()
        });
    }
}

impl Drop for HostPages {
    fn drop(&mut self) {
        let Span { start, len } = self.span;
        let unpin = (self.is_pinned.get() == Some(&true)).then_some(Undo::Unpin(start));
        for undo in unpin.into_iter().chain([Undo::FreeHostPages(start, len)]) {
            // SAFETY: this is the one owner, and it is going away.
            unsafe { self.device.undo(undo) }
        }
    }
}

/// Part of some host pages.
#[derive(Clone)]
pub(crate) struct HostPart {
    pub pages: Arc<HostPages>,
    pub span: Span,
}

pub(crate) enum Contents {
    /// In these parts, one after the other. With none, the contents were dropped.
    OnHost(Vec<HostPart>),
    /// Already in the chunk that is to be mapped.
    OnCard(Arc<Chunk>),
}

/// Stands in the page table wherever its chunk is to come back, and goes with the last such place.
pub(crate) struct SavedChunk {
    pub len: usize,
    pub tag: TagId,
    pub contents: Contents,
    device: Arc<Device>,
}

impl SavedChunk {
    pub fn new(device: &Arc<Device>, len: usize, tag: TagId, contents: Contents) -> Arc<Self> {
        let saved = Self { len, tag, contents, device: Arc::clone(device) };
        device.sleeping.fetch_add(saved.lack(), Relaxed);
        Arc::new(saved)
    }

    /// What bringing it back takes from the card.
    pub fn lack(&self) -> usize {
        if let Contents::OnHost(_) = self.contents { self.len } else { 0 }
    }

    /// The chunk to map in its place.
    pub fn chunk(&self) -> Result<Arc<Chunk>> {
        match &self.contents {
            Contents::OnHost(_) => Chunk::create(&self.device, self.len, Purpose::General),
            Contents::OnCard(chunk) => Ok(Arc::clone(chunk)),
        }
    }
}

impl Drop for SavedChunk {
    fn drop(&mut self) {
        self.device.sleeping.fetch_sub(self.lack(), Relaxed);
    }
}
