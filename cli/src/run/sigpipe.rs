//! Hands on an ignored `SIGPIPE`, as systemd gives its services.
//!
//! Rust ignores that signal before `main` and gives it its default at `exec`, whatever it was.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static WAS_IGNORED: AtomicBool = AtomicBool::new(false);

// SAFETY: the loader calls it before Rust's runtime starts, and it needs nothing of that.
#[unsafe(link_section = ".init_array")]
#[used]
static AT_START: extern "C" fn() = {
    extern "C" fn note() {
        WAS_IGNORED.store(ignore() == libc::SIG_IGN, Relaxed);
    }
    note
};

pub fn hand_on(program: &mut Command) {
    if WAS_IGNORED.load(Relaxed) {
        // SAFETY: `signal` is async-signal-safe.
        unsafe { program.pre_exec(|| Ok(_ = ignore())) };
    }
}

/// Returns what the signal did before.
fn ignore() -> libc::sighandler_t {
    // SAFETY: no handler is installed.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) }
}
