//! The last handle and the last blocks go at once. Just one of them must destroy the state.
//!
//! A pool is one handle to its stream. Each model ends with the ways that its frees went.

use super::block::Way::{Bypass, HeapLock, LoanLock, SharedStack};
use super::block::{Block, LARGE, SMALL};
use super::{explore, race};

#[test]
fn close_against_the_owners_small_free() {
    explore([Bypass, SharedStack, HeapLock], |pool| {
        let block = Block::new(pool.stream(), SMALL);
        race(|| block.free(), || drop(pool)).0
    });
}

#[test]
fn close_against_a_small_free_on_the_shared_stack() {
    explore([SharedStack, HeapLock], |pool| {
        let block = Block::new(pool.stream(), SMALL);
        race(|| drop(pool), || block.free()).1
    });
}

#[test]
fn close_against_two_small_frees() {
    let endings = [
        (Bypass, SharedStack),
        (Bypass, HeapLock),
        (SharedStack, SharedStack),
        (SharedStack, HeapLock),
        (HeapLock, SharedStack),
        (HeapLock, HeapLock),
    ];
    explore(endings, |pool| {
        let [own, other] = [SMALL; 2].map(|bytes| Block::new(pool.stream(), bytes));
        race(|| race(|| own.free(), || other.free()), || drop(pool)).0
    });
}

/// The close empties the local heap as it revokes the bias, so the local heap's lock never serves.
#[test]
fn close_against_the_favourites_large_free() {
    explore([Bypass, HeapLock], |pool| {
        let block = Block::in_favour(pool.stream());
        race(|| block.free(), || drop(pool)).0
    });
}

#[test]
fn close_against_a_large_free_under_the_loans_lock() {
    explore([LoanLock, HeapLock], |pool| {
        let block = Block::on_loan(pool.stream());
        race(|| drop(pool), || block.free()).1
    });
}

/// The free checks the local heap out if it comes first, and the close must check it in again.
#[test]
fn close_against_a_large_free_with_no_loan() {
    explore([HeapLock], |pool| {
        let block = Block::new(pool.stream(), LARGE);
        pool.stats();
        race(|| drop(pool), || block.free()).1
    });
}

#[test]
fn two_last_frees_on_a_closed_lane() {
    for sizes in [[SMALL, SMALL], [SMALL, LARGE], [LARGE, LARGE]] {
        explore([(HeapLock, HeapLock)], move |pool| {
            let [first, second] = sizes.map(|bytes| Block::new(pool.stream(), bytes));
            drop(pool);
            race(|| first.free(), || second.free())
        });
    }
}

/// Only the count orders the first drop, and the uses before it, ahead of the destruction.
#[test]
fn two_last_handles_against_each_other() {
    explore([()], |pool| {
        let stream = pool.stream().clone();
        race(|| drop(pool), move || _ = stream.as_raw()).0
    });
}

/// An empty block is counted as a handle.
#[test]
fn close_against_an_empty_blocks_free() {
    explore([()], |pool| {
        let empty = pool.stream().alloc::<u8>(0).unwrap();
        race(|| drop(pool), || drop(empty)).0
    });
}
