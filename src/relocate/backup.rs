//! The host memory that keeps the contents of a tag's chunks while they sleep.

use std::sync::{Arc, Mutex};
use std::thread;

use crate::bytes::Bytes;
use crate::driver::{Device, HostPages, HostPart, available_host_memory};
use crate::error::{Error, ErrorKind, Result};
use crate::signals::without_signals;
use crate::span::Span;
use crate::sync::Unpoisoned;
use crate::tuning::{BACKUP_THREADS, HOST_MARGIN, MOVE_BATCH};

#[derive(Default)]
pub(super) struct Backup {
    pub pages: Vec<Arc<HostPages>>,
    /// It stays for the next sleep.
    pub is_kept: bool,
}

fn too_little(len: usize, why: &str) -> Error {
    let message = format!("the host has too little memory to keep {} more: {why}", Bytes(len));
    Error::new(ErrorKind::Unsupported, message)
}

/// Linux promises more memory than it has, and kills a process that then uses it. So this asks first.
pub(super) fn check_host_has(len: usize) -> Result<()> {
    match (len > 0).then(available_host_memory).flatten() {
        Some(available) if available < len.saturating_add(HOST_MARGIN) => {
            Err(too_little(len, &format!("{} are available", Bytes(available))))
        }
        _ => Ok(()),
    }
}

impl Backup {
    pub fn len(&self) -> usize {
        self.pages.iter().map(|it| it.span.len).sum()
    }

    /// Finds room for chunks of these lengths, and adds pages as needed. Nothing is saved here now.
    pub fn divide(&mut self, device: &Arc<Device>, lens: &[usize]) -> Result<Vec<Vec<HostPart>>> {
        let lack = lens.iter().sum::<usize>().saturating_sub(self.len());
        let new = |it: Span| HostPages::new(device, it.len).map(Arc::new);
        let new: Option<Vec<_>> = Span::between(0, lack).tiles(MOVE_BATCH).map(new).collect();
        self.pages.extend(new.ok_or_else(|| too_little(lack, "the kernel refused"))?);

        let whole =
            |pages: &Arc<HostPages>| HostPart { pages: Arc::clone(pages), span: pages.span };
        let mut unused: Vec<_> = self.pages.iter().rev().map(whole).collect();
        let take = |&(mut len): &usize| {
            let mut parts = Vec::new();
            while len > 0
                && let Some(HostPart { pages, span }) = unused.pop()
            {
                let used = Span { len: len.min(span.len), ..span };
                let rest = Span::between(used.end(), span.end());
                unused
                    .extend((rest.len > 0).then(|| HostPart { pages: pages.clone(), span: rest }));
                parts.push(HostPart { pages, span: used });
                len -= used.len;
            }
            parts
        };
        Ok(lens.iter().map(take).collect())
    }

    /// Takes out the pages that no chunk is saved in, unless they are kept.
    pub fn shed(&mut self) -> impl Iterator<Item = Arc<HostPages>> {
        self.pages.extract_if(.., |pages| !self.is_kept && Arc::strong_count(pages) == 1)
    }
}

/// Runs `step`, while other threads do `work` on each of `pages` in order. The kernel clears and
/// frees pages far more slowly than the link fills them. If no thread starts, no work is done.
pub(super) fn with_threads<R>(
    pages: Vec<Arc<HostPages>>,
    work: fn(Arc<HostPages>),
    step: impl FnOnce() -> R,
) -> R {
    let (threads, pages) = (pages.len().min(BACKUP_THREADS), Mutex::new(pages.into_iter()));
    let serve = || std::iter::from_fn(|| pages.lock().unpoisoned().next()).for_each(work);
    thread::scope(|scope| {
        for _ in 0..threads {
            let thread = thread::Builder::new().name("vmpool-backup".into());
            _ = without_signals(|| thread.spawn_scoped(scope, serve));
        }
        step()
    })
}
