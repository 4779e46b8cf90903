//! The process's one fork handler, and the questions that it lets the rest of the code ask.
//!
//! A child has its parent's pointers but no CUDA context, and a lock that another thread held at
//! the fork stays held for ever. So a child must not touch an inherited pool at all.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once};

use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::error::{Error, ErrorKind, Result};
use crate::sync::Unpoisoned;

/// How many forks lie between the first process and this one.
static DEPTH: AtomicU32 = AtomicU32::new(0);

static CLOSE_ON_FORK: Mutex<FxHashSet<RawFd>> = Mutex::new(FxHashSet::with_hasher(FxBuildHasher));

/// The file descriptors that a forked child closes at once. A fork waits for this lock.
pub(crate) type CloseOnFork = MutexGuard<'static, FxHashSet<RawFd>>;

pub(crate) fn close_on_fork() -> CloseOnFork {
    CLOSE_ON_FORK.lock().unpoisoned()
}

fn install_handler() {
    thread_local! {
        /// Held while this thread forks.
        static DESCRIPTORS: Cell<Option<CloseOnFork>> = const { Cell::new(None) };
    }
    extern "C" fn before_fork() {
        _ = DESCRIPTORS.try_with(|slot| slot.set(Some(close_on_fork())));
    }
    extern "C" fn in_parent() {
        _ = DESCRIPTORS.try_with(Cell::take);
    }
    extern "C" fn in_child() {
        DEPTH.fetch_add(1, Relaxed);
        if let Ok(Some(mut descriptors)) = DESCRIPTORS.try_with(Cell::take) {
            // SAFETY: their owners neither use nor close them in a child.
            descriptors.drain().for_each(|fd| _ = unsafe { libc::close(fd) });
        }
    }
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the child only counts, closes descriptors and unlocks, which is all allowed
        // between fork and exec.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
}

/// The process in which something was made.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        install_handler();
        Self(DEPTH.load(Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == DEPTH.load(Relaxed)
    }

    pub fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let message = "this pool belongs to the parent process: CUDA does not survive a fork";
        Err(Error::new(ErrorKind::Forked, message))
    }
}

/// The first process to use some static state. A child that is forked later must keep out of that
/// state, while one that is forked earlier may claim it for itself.
pub struct FirstProcess(AtomicU32);

impl FirstProcess {
    const NONE: u32 = u32::MAX;

    /// For state that no process has used yet.
    pub const fn unclaimed() -> Self {
        Self(AtomicU32::new(Self::NONE))
    }

    /// Call before taking any of the state's locks.
    #[inline]
    pub fn claim(&self) {
        if self.0.load(Relaxed) == Self::NONE {
            self.0.store(Process::current().0, Relaxed);
        }
    }

    /// Whether this process was forked from one that had claimed the state.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.load(Relaxed) < DEPTH.load(Relaxed)
    }
}
