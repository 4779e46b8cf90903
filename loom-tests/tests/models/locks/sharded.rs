//! The lock of the C interface's table of blocks, which favours the shard's owner.

use std::rc::Rc;

use loom::thread::{JoinHandle, spawn};
use vmpool_lock::sync::STREAK;
use vmpool_lock::{Sharded, shard};

use crate::explore;

type Count = Rc<Sharded<usize>>;

/// A count of 0 in shard 0, which this thread owns.
fn owned_count() -> Count {
    let count = Rc::new(Sharded::new());
    shard::claim(0);
    // loom cannot see a `OnceLock` publish the shard, so that is made before any race.
    drop(count.lock(0));
    count
}

/// Adds as the owner, and says whether it got round the lock.
fn add(count: &Count) -> bool {
    let own = count.own().unwrap();
    // SAFETY: this thread owns the shard, and takes the lock only if there is no result.
    let is_done = unsafe { own.enter() }.map(|mut value| *value += 1).is_some();
    if !is_done {
        *count.lock(0) += 1;
    }
    is_done
}

/// Adds on another thread.
fn visit(count: &Count) -> JoinHandle<()> {
    let count = Rc::clone(count);
    spawn(move || *count.lock(0) += 1)
}

/// The second visitor finds the bias revoked, and relies on the first one's wait.
#[test]
fn two_recorded_against_the_owner() {
    explore([false, true], || {
        let count = owned_count();
        let recorded = [visit(&count), visit(&count)];
        let got_round = add(&count);
        recorded.into_iter().for_each(|visitor| visitor.join().unwrap());
        assert_eq!(*count.lock(0), 3);
        got_round
    });
}

#[test]
fn a_visitor_against_the_owners_return_to_favour() {
    explore([false, true], || {
        let count = owned_count();
        visit(&count).join().unwrap();
        let visitor = visit(&count);
        (0..STREAK).for_each(|_| assert!(!add(&count)));
        let got_round = add(&count);
        visitor.join().unwrap();
        assert_eq!(*count.lock(0), STREAK + 3);
        got_round
    });
}
