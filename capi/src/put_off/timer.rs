//! The threads that trims need: one that ticks while there is something to watch, and one for each
//! step that must not block its caller for long.

use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use vmpool::internal::{spawn, unless_exiting, without_signals};

/// Well under the time that a new process needs to make its context.
const TICK: Duration = Duration::from_millis(25);

/// The thread ends when this is dropped.
pub(super) struct Timer(SyncSender<()>);

impl Timer {
    /// After each [`wake`](Self::wake), `tick` runs until it returns false. `None` if the process
    /// can have no more threads.
    pub fn start(mut tick: impl FnMut() -> bool + Send + 'static) -> Option<Self> {
        let (waker, wakes) = mpsc::sync_channel(1);
        let serve = move || {
            for () in wakes {
                thread::sleep(TICK);
                while unless_exiting(&mut tick) {
                    thread::sleep(TICK);
                }
            }
        };
        spawn("vmpool-trim", serve).ok().map(|()| Self(waker))
    }

    pub fn wake(&self) {
        // If the channel is full, a wake is on its way already.
        _ = self.0.try_send(());
    }
}

/// Runs `step` on a new thread, and gives its result if that comes in time. If the process can have
/// no more threads, it runs on this one.
pub(super) fn run_within<R: Send + 'static>(
    time: Duration,
    step: impl FnOnce() -> R + Clone + Send + 'static,
) -> Option<R> {
    let ((sender, result), copy) = (mpsc::channel(), step.clone());
    let run = move || _ = sender.send(unless_exiting(copy));
    match without_signals(|| thread::Builder::new().name("vmpool-trim".into()).spawn(run)) {
        Ok(_) => result.recv_timeout(time).ok(),
        Err(_) => Some(step()),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier};

    use super::*;

    #[test]
    fn a_step_that_waits_for_its_caller_is_left_to_finish_later() {
        let meeting = Arc::new(Barrier::new(2));
        let theirs = Arc::clone(&meeting);
        assert_eq!(run_within(Duration::from_millis(1), move || _ = theirs.wait()), None);
        meeting.wait();
        assert_eq!(run_within(Duration::from_secs(60), || 7), Some(7));
    }
}
