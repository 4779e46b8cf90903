//! The solver's time limit.

use std::time::{Duration, Instant};

/// When to stop. Kept as a start and a length, since an `Instant` cannot hold every sum.
#[derive(Clone, Copy)]
pub(super) struct Deadline {
    start: Instant,
    limit: Duration,
}

impl Deadline {
    pub fn after(limit: Duration) -> Self {
        Self { start: Instant::now(), limit }
    }

    /// Leaves time to check the plan, which takes no longer than the setup so far, and 2% to spare.
    pub fn less_time_to_check(self) -> Self {
        Self { limit: self.limit.saturating_sub(self.start.elapsed() + self.limit / 50), ..self }
    }

    /// `None` once it has passed, for use with `?`.
    pub fn remains(self) -> Option<()> {
        (!self.passed()).then_some(())
    }

    pub fn passed(self) -> bool {
        self.start.elapsed() >= self.limit
    }
}
