//! Finishes a clean-up that is not possible yet, and that has no owner left to try it again.

use std::mem::ManuallyDrop;
use std::thread;

use crate::exit;
use crate::tuning::RETRY_PAUSES;

/// Repeats `step` on a thread of its own until it returns true, and only then drops it.
///
/// It is never dropped if the process exits first, or can start no thread.
pub fn in_background(step: impl FnMut() -> bool + Send + 'static) {
    let mut step = ManuallyDrop::new(step);
    let repeat = move || {
        let (mut pause, longest) = RETRY_PAUSES;
        while !exit::unless_exiting(&mut *step) {
            thread::sleep(pause);
            pause = longest.min(2 * pause);
        }
        exit::unless_exiting(|| drop(ManuallyDrop::into_inner(step)));
    };
    _ = exit::spawn("vmpool-retry", repeat);
}
