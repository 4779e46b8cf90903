//! Progress on standard error, for runs that last long enough to need it.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

/// Silent at first. Then a terminal gets one line that is redrawn, and a log a line now and then.
pub struct Progress {
    task: String,
    due: Instant,
    on_screen: bool,
}

const ERASE_LINE: &str = "\r\x1b[K";

impl Progress {
    pub fn new() -> Self {
        Self { task: String::new(), due: Instant::now() + Duration::from_secs(2), on_screen: false }
    }

    /// Names what the next updates are about.
    pub fn begin(&mut self, task: String) {
        self.task = task;
    }

    pub fn update(&mut self, done: usize, total: usize) {
        let now = Instant::now();
        if now < self.due {
            return;
        }
        let mut stderr = io::stderr().lock();
        self.on_screen = stderr.is_terminal();
        let (before, after, pause) =
            if self.on_screen { (ERASE_LINE, "", 200) } else { ("", "\n", 5000) };
        let _ = write!(stderr, "{before}{}: {}%{after}", self.task, 100 * done / total);
        self.due = now + Duration::from_millis(pause);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.on_screen {
            let _ = io::stderr().write_all(ERASE_LINE.as_bytes());
        }
    }
}
