//! A block's stream is used while the last handle closes the state.

use super::block::Way::{self, Bypass, HeapLock, SharedStack};
use super::block::{Block, LARGE, SMALL};
use super::{explore, race};

/// Once the block is freed, only the clone keeps the state alive for the next one.
fn grant(block: Block, bytes: usize) -> Way {
    let stream = block.stream().clone();
    let way = block.free();
    let next = Block::new(&stream, bytes);
    drop(stream);
    next.free();
    way
}

#[test]
fn close_against_a_clone_from_a_small_block() {
    explore([Bypass, SharedStack, HeapLock], |pool| {
        let block = Block::new(pool.stream(), SMALL);
        race(|| grant(block, SMALL), || drop(pool)).0
    });
}

#[test]
fn close_against_a_clone_from_a_large_block() {
    explore([Bypass, HeapLock], |pool| {
        let block = Block::in_favour(pool.stream());
        race(|| grant(block, LARGE), || drop(pool)).0
    });
}

/// With no clone the state stays closed, so the allocation must open no list and check nothing out.
fn allocate_beside(block: Block, bytes: usize) -> Way {
    let next = Block::new(block.stream(), bytes);
    let way = next.came_by;
    block.free();
    next.free();
    way
}

#[test]
fn close_against_a_small_allocation_through_a_block() {
    explore([SharedStack, HeapLock], |pool| {
        let block = Block::new(pool.stream(), SMALL);
        race(|| allocate_beside(block, SMALL), || drop(pool)).0
    });
}

#[test]
fn close_against_a_large_allocation_through_a_block() {
    explore([Bypass, HeapLock], |pool| {
        let block = Block::in_favour(pool.stream());
        race(|| allocate_beside(block, LARGE), || drop(pool)).0
    });
}

/// The state is closed when the free takes the lock, and may be open again by the time it unlocks.
#[test]
fn a_free_on_a_closed_lane_against_a_clone() {
    explore([HeapLock], |pool| {
        let [first, second] = [SMALL, LARGE].map(|bytes| Block::new(pool.stream(), bytes));
        drop(pool);
        race(|| grant(first, SMALL), || second.free()).0
    });
}
