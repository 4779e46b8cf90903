//! The lock of a local heap, which favours whoever has a streak.

use std::rc::Rc;

use loom::thread::spawn;
use vmpool_lock::sync::STREAK;
use vmpool_lock::{Locked, shard};

use crate::explore;

/// Says whether it got round the lock.
fn add(count: &Locked<usize>) -> bool {
    let step = |count: &mut usize| {
        *count += 1;
        Some(())
    };
    // SAFETY: the lock is taken only afterwards.
    let is_done = count.bypass().and_then(|bypass| unsafe { bypass.run(step) }).is_some();
    if !is_done {
        step(&mut count.lock());
    }
    is_done
}

#[test]
fn two_threads_take_the_favour_from_each_other() {
    // Ends with whether the first favoured thread got round the lock, and whether its rival did at last.
    // Only a turn at the lock can end the rival's streak.
    explore([(false, false), (false, true), (true, true)], || {
        let count = Rc::new(Locked::new(0));
        shard::claim(0);
        (0..STREAK).for_each(|_| assert!(!add(&count)));
        let shared = Rc::clone(&count);
        let rival = spawn(move || {
            shard::claim(1);
            (0..STREAK).for_each(|_| assert!(!add(&shared)));
            add(&shared)
        });
        let ending = (add(&count) & add(&count), rival.join().unwrap());
        assert_eq!(*count.lock(), 2 * STREAK + 3);
        ending
    });
}
