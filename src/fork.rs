//! Tells whether this process is a forked child of the one that made a pool.
//!
//! A child has its parent's pointers but no CUDA context, and a lock that another thread held at
//! the fork stays held for ever. So a child must not touch an inherited pool at all.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::error::{Error, ErrorKind, Result};

/// How many forks lie between the first process and this one.
static DEPTH: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        extern "C" fn in_child() {
            DEPTH.fetch_add(1, Ordering::Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler touches one atomic, which is allowed between fork and exec.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        Self(DEPTH.load(Ordering::Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == DEPTH.load(Ordering::Relaxed)
    }

    pub fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let message = "this pool belongs to the parent process: CUDA does not survive a fork";
        Err(Error::new(ErrorKind::Forked, message))
    }
}
