//! A local heap is checked in, or changes hands, while its stream takes and frees large blocks.

use vmpool_on_loom::Pool;
use vmpool_on_loom::testing::check_invariants;

use super::block::Way::{Bypass, HeapLock, LoanLock};
use super::block::{Block, LARGE};
use super::{explore, race};

/// Checks the local heap in, checks the invariants, and says how many large blocks there are.
fn audit(pool: &Pool) -> usize {
    let live = pool.stats().live / LARGE;
    check_invariants(pool).unwrap();
    live
}

#[test]
fn a_call_in_against_the_favourites_take() {
    explore([(Bypass, 2), (HeapLock, 1)], |pool| {
        let (first, auditor) = (Block::in_favour(pool.stream()), pool.clone());
        let (second, seen) = race(|| Block::new(pool.stream(), LARGE), move || audit(&auditor));
        assert_eq!(audit(&pool), 2);
        drop(first);
        (second.came_by, seen)
    });
}

#[test]
fn a_call_in_against_the_favourites_free() {
    explore([(Bypass, 0), (HeapLock, 1)], |pool| {
        let (block, auditor) = (Block::in_favour(pool.stream()), pool.clone());
        let ending = race(|| block.free(), move || audit(&auditor));
        assert_eq!(audit(&pool), 0);
        ending
    });
}

#[test]
fn another_threads_take_against_the_favourites_free_and_take() {
    explore([Bypass, LoanLock], |pool| {
        let (block, stream) = (Block::in_favour(pool.stream()), pool.stream().clone());
        let renew = || {
            block.free();
            Block::new(pool.stream(), LARGE)
        };
        let (own, _other) = race(renew, move || Block::new(&stream, LARGE));
        assert_eq!(audit(&pool), 2);
        own.came_by
    });
}

/// The second to lock the heap may find that the first has just borrowed what it came for.
#[test]
fn two_takes_race_to_borrow() {
    explore([(LoanLock, HeapLock), (HeapLock, LoanLock), (HeapLock, HeapLock)], |pool| {
        Block::new(pool.stream(), LARGE).free();
        assert_eq!(audit(&pool), 0);
        let stream = pool.stream().clone();
        let (own, other) =
            race(|| Block::new(pool.stream(), LARGE), move || Block::new(&stream, LARGE));
        assert_eq!(audit(&pool), 2);
        (own.came_by, other.came_by)
    });
}
