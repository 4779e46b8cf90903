//! The biased lock, with a count behind it that loom watches for races.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use loom::cell::Cell;

use crate::exclusion::BiasedLock;

struct Counter {
    lock: BiasedLock,
    count: Cell<usize>,
}

impl Counter {
    /// Says whether it got round the lock.
    fn add(&self, caller: usize) -> bool {
        let step = || self.count.set(self.count.get() + 1);
        let bypass =
            self.lock.turnstile(caller).and_then(|it| it.pass(|| Some(()).inspect(|()| step())));
        if bypass.is_none() {
            let _guard = self.lock.lock(caller);
            step();
        }
        bypass.is_some()
    }
}

#[test]
fn two_threads_take_the_favour_from_each_other() {
    let any_bypass = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&any_bypass);
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(3);
    checker.check(move || {
        let counter = Rc::new(Counter { lock: BiasedLock::new(2, 1), count: Cell::new(0) });
        counter.add(0);
        let threads = [0, 1].map(|caller| {
            let counter = Rc::clone(&counter);
            loom::thread::spawn(move || counter.add(caller) & counter.add(caller))
        });
        let [first, _] = threads.map(|thread| thread.join().unwrap());
        seen.fetch_or(first, Relaxed);
        assert_eq!(counter.count.get(), 5);
    });
    assert!(any_bypass.load(Relaxed), "the favourite never got round the lock");
}
