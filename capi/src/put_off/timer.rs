//! A thread that ticks while there is something to watch, and sleeps otherwise.

use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use vmpool::internal::{unless_exiting, watch_exit};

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
        watch_exit();
        thread::Builder::new().name("vmpool-trim".into()).spawn(serve).ok().map(|_| Self(waker))
    }

    pub fn wake(&self) {
        // If the channel is full, a wake is on its way already.
        _ = self.0.try_send(());
    }
}
