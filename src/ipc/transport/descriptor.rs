//! File descriptors that no forked child keeps.
//!
//! A child's copy of a socket would hide its parent's death from the other side, and its copy of a
//! chunk would keep that memory on the card.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, OnceLock};

use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::error::Result;
use crate::fork::Process;
use crate::sync::Unpoisoned;

static OPEN: Mutex<FxHashSet<RawFd>> = Mutex::new(FxHashSet::with_hasher(FxBuildHasher));

thread_local! {
    /// The lock on [`OPEN`], while this thread forks.
    static FORKING: Cell<Option<MutexGuard<'static, FxHashSet<RawFd>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    _ = FORKING.try_with(|slot| slot.set(Some(OPEN.lock().unpoisoned())));
}

extern "C" fn in_parent() {
    _ = FORKING.try_with(Cell::take);
}

extern "C" fn in_child() {
    if let Ok(Some(mut open)) = FORKING.try_with(Cell::take) {
        // SAFETY: their owners neither use nor close them in a child.
        open.drain().for_each(|fd| _ = unsafe { libc::close(fd) });
    }
}

/// Fails in a forked child of a process that has exported or imported. Such a child must take none
/// of this folder's locks, so every way in starts here.
pub(super) fn check_process() -> Result<()> {
    static FIRST: OnceLock<Process> = OnceLock::new();
    let watch = || {
        // SAFETY: the child's handler only closes descriptors and lets go of a lock.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        Process::current()
    };
    FIRST.get_or_init(watch).check()
}

pub(super) struct Descriptor(ManuallyDrop<OwnedFd>);

/// Holds off forks while descriptors are made. Nothing may block, or drop a descriptor, meanwhile.
pub(super) struct NoFork(MutexGuard<'static, FxHashSet<RawFd>>);

impl NoFork {
    pub fn begin() -> Self {
        Self(OPEN.lock().unpoisoned())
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
            let mut open = OPEN.lock().unpoisoned();
            open.remove(&self.0.as_raw_fd());
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}
