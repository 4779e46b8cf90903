//! A trim drains the lists, and gives their memory back, while a thread makes warm calls.
//!
//! A take under the heap's lock opens the list again, so the free after it never needs that lock.

use vmpool_on_loom::Pool;
use vmpool_on_loom::testing::check_invariants;

use super::block::Way::{self, Bypass, HeapLock, SharedStack};
use super::block::{Block, SMALL};
use super::{explore, race};

/// Takes a block and frees it.
fn cycle(pool: &Pool) -> (Way, Way) {
    let block = Block::new(pool.stream(), SMALL);
    (block.came_by, block.free())
}

fn check_empty(pool: &Pool) {
    check_invariants(pool).unwrap();
    pool.trim().unwrap();
    assert_eq!(pool.stats().held, 0, "a block was lost");
}

#[test]
fn a_trim_against_the_owners_take_and_free() {
    let endings = [
        (Bypass, Bypass),
        (Bypass, SharedStack),
        (Bypass, HeapLock),
        (SharedStack, SharedStack),
        (SharedStack, HeapLock),
        (HeapLock, Bypass),
    ];
    explore(endings, |pool| {
        cycle(&pool);
        let trimmer = pool.clone();
        let (ways, _) = race(|| cycle(&pool), move || trimmer.trim().unwrap());
        check_empty(&pool);
        ways
    });
}

#[test]
fn a_trim_against_a_take_and_free_on_the_shared_stack() {
    let endings = [(SharedStack, SharedStack), (SharedStack, HeapLock), (HeapLock, SharedStack)];
    explore(endings, |pool| {
        cycle(&pool);
        let user = pool.clone();
        let (_, ways) = race(|| pool.trim().unwrap(), move || cycle(&user));
        check_empty(&pool);
        ways
    });
}
