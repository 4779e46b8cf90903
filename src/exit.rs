//! Keeps the library's own threads out of a driver that is being shut down.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::fork::Process;
use crate::signals::without_signals;
use crate::tuning::EXIT_TIMEOUT;

static WATCHED: OnceLock<Process> = OnceLock::new();
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static STEPS: AtomicUsize = AtomicUsize::new(0);

/// Starts such a thread. It takes none of the program's signals.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<()> {
    watch();
    without_signals(|| thread::Builder::new().name(name.into()).spawn(run)).map(drop)
}

/// The driver has started by now, so this handler runs before the driver's.
fn watch() {
    extern "C" fn at_exit() {
        // Each thread has registered it, and one wait is enough.
        if IS_EXITING.swap(true, SeqCst) {
            return;
        }
        let (start, has_threads) =
            (Instant::now(), WATCHED.get().is_some_and(|it| it.is_current()));
        while has_threads && STEPS.load(SeqCst) > 0 && start.elapsed() < EXIT_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    }
    WATCHED.get_or_init(Process::current);
    // SAFETY: the handler uses only statics that are never destroyed.
    unsafe { libc::atexit(at_exit) };
}

/// Whether those threads have stopped, or are about to.
pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

/// Runs a step of such a thread, which holds no lock. Once the process is exiting, it never
/// returns instead.
pub fn unless_exiting<R>(step: impl FnOnce() -> R) -> R {
    STEPS.fetch_add(1, SeqCst);
    if is_exiting() {
        STEPS.fetch_sub(1, SeqCst);
        loop {
            thread::park();
        }
    }
    let outcome = step();
    STEPS.fetch_sub(1, SeqCst);
    outcome
}
