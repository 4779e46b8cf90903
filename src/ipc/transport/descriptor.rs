//! File descriptors that no forked child keeps.
//!
//! A child's copy of a socket would hide its parent's death from the other side, and its copy of a
//! chunk would keep that memory on the card.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use crate::error::Result;
use crate::fork::{CloseOnFork, Process, close_on_fork};

/// Fails in a forked child of a process that has talked to another. Such a child must take none
/// of this folder's locks, so every way in starts here.
pub(super) fn check_process() -> Result<()> {
    static FIRST: LazyLock<Process> = LazyLock::new(Process::current);
    FIRST.check()
}

/// Says for each descriptor whether it is ready. At the deadline none may be.
pub(super) fn wait_for_any<'a>(
    fds: impl IntoIterator<Item = BorrowedFd<'a>>,
    until: PollFlags,
    deadline: Option<Instant>,
) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> =
        fds.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, until)).collect();
    retry_on_intr(|| {
        let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
        poll(&mut polled, left.and_then(|left| Timespec::try_from(left).ok()).as_ref())
    })?;
    Ok(polled.iter().map(|it| !it.revents().is_empty()).collect())
}

pub(super) struct Descriptor(ManuallyDrop<OwnedFd>);

/// Holds off forks while descriptors are made. Nothing may block, or drop a descriptor, meanwhile.
pub(super) struct NoFork(CloseOnFork);

impl NoFork {
    pub fn begin() -> Self {
        Self(close_on_fork())
    }

    pub fn adopt(&mut self, fd: OwnedFd) -> Descriptor {
        self.0.insert(fd.as_raw_fd());
        Descriptor(ManuallyDrop::new(fd))
    }
}

impl Descriptor {
    /// `make` does not block.
    pub fn open(make: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Self> {
        let mut no_fork = NoFork::begin();
        Ok(no_fork.adopt(make()?))
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if check_process().is_ok() {
            let mut open = close_on_fork();
            open.remove(&self.0.as_raw_fd());
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
