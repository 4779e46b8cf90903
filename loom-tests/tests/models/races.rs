//! One model for each race.
//!
//! The lane and its memory check every step. A model also returns how its race ended, and lists
//! all the ways that it can, so that it fails if loom never reaches the case that it is there for.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use loom::thread::JoinHandle;

use crate::classes::Drain;
use crate::lane::Freed::{Kept, Pushed, Restocked};
use crate::lane::{Block, Lane};
use crate::memory::BLOCK;

/// How often one execution may interrupt a thread, unless `LOOM_MAX_PREEMPTIONS` says otherwise.
/// Each one more takes several times as long.
const PREEMPTIONS: usize = 3;

/// Runs `model` on a new lane in each of loom's executions. It must free every block that it takes.
fn explore<T, const N: usize>(slab_blocks: usize, endings: [T; N], model: fn(&Rc<Lane>) -> T)
where
    T: Debug + Ord + Send + 'static,
{
    let reached = Arc::new(Mutex::new(BTreeSet::new()));
    let log = Arc::clone(&reached);
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(PREEMPTIONS);
    checker.check(move || {
        let lane = Rc::new(Lane::new(slab_blocks));
        let ending = model(&lane);
        lane.finish();
        log.lock().unwrap().insert(ending);
    });
    assert_eq!(*reached.lock().unwrap(), BTreeSet::from(endings), "the endings differ");
}

/// loom's threads share one real thread, so an `Rc` will do, and it orders nothing between them.
fn spawn<T: 'static>(lane: &Rc<Lane>, work: impl FnOnce(&Lane) -> T + 'static) -> JoinHandle<T> {
    let lane = Rc::clone(lane);
    loom::thread::spawn(move || work(&lane))
}

/// Frees a block, and says which it was, counted from the start of memory.
fn retire(lane: &Lane, block: Block) -> usize {
    let number = block.address / BLOCK;
    lane.free(block);
    number
}

/// Leaves the first `N` blocks on the list, with the last on top.
fn warm_up<const N: usize>(lane: &Lane) {
    for block in [(); N].map(|()| lane.allocate()) {
        assert_eq!(lane.free(block), Pushed);
    }
}

#[test]
fn two_warm_allocations_never_share_a_block() {
    explore(2, [[0, 1], [1, 0]], |lane| {
        warm_up::<2>(lane);
        let other = spawn(lane, Lane::allocate);
        [lane.allocate(), other.join().unwrap()].map(|block| retire(lane, block))
    });
}

#[test]
fn two_cold_allocations_never_share_a_block() {
    // The loser pops from the winner's slab, or has already missed and adds its own.
    explore(2, [[0, 1], [0, 2], [1, 0], [2, 0]], |lane| {
        let other = spawn(lane, Lane::allocate);
        [lane.allocate(), other.join().unwrap()].map(|block| retire(lane, block))
    });
}

#[test]
fn free_against_allocate() {
    explore(2, [0, 1], |lane| {
        let block = lane.allocate();
        let allocator = spawn(lane, Lane::allocate);
        assert_eq!(lane.free(block), Pushed);
        retire(lane, allocator.join().unwrap())
    });
}

#[test]
fn free_against_free() {
    explore(2, [[0, 1], [1, 0]], |lane| {
        let [first, second] = [lane.allocate(), lane.allocate()];
        let other = spawn(lane, |lane| lane.free(second));
        assert_eq!([lane.free(first), other.join().unwrap()], [Pushed; 2]);
        [lane.allocate(), lane.allocate()].map(|block| retire(lane, block))
    });
}

#[test]
fn a_cross_thread_free_publishes_the_contents() {
    explore(1, [None, Some(7)], |lane| {
        let block = lane.allocate();
        let writer = spawn(lane, |lane| {
            lane.memory.replace(block.address, 7);
            lane.free(block)
        });
        let reader = spawn(lane, |lane| {
            let block = lane.pop()?;
            let contents = lane.memory.replace(block.address, 0);
            lane.free(block);
            Some(contents)
        });
        assert_eq!(writer.join().unwrap(), Pushed);
        reader.join().unwrap()
    });
}

/// A pop releases nothing, so the free of the block below has to reach its new user through one.
#[test]
fn a_free_is_published_through_another_threads_pop() {
    explore(2, [[None, None], [None, Some(0)], [None, Some(1)], [Some(0), Some(1)]], |lane| {
        let [first, second] = [lane.allocate(), lane.allocate()];
        let poppers = [spawn(lane, Lane::pop), spawn(lane, Lane::pop)];
        lane.free(first);
        lane.free(second);
        let mut popped = poppers.map(|popper| popper.join().unwrap());
        popped.sort_by_key(|block| block.as_ref().map(|block| block.address));
        popped.map(|block| block.map(|block| retire(lane, block)))
    });
}

#[test]
fn refill_against_pop() {
    // The refill keeps block 0, and pushes 2 and then 1.
    explore(3, [None, Some(1), Some(2)], |lane| {
        let popper = spawn(lane, Lane::pop);
        let kept = lane.refill();
        let popped = popper.join().unwrap();
        assert_eq!(retire(lane, kept), 0);
        popped.map(|block| retire(lane, block))
    });
}

#[test]
fn drain_against_pop_and_push() {
    // Ends with what was popped, how the free went, and how many slabs the drain returned.
    let endings = [
        (None, Restocked, 0),
        (None, Pushed, 1),
        (Some(0), Pushed, 0),
        (Some(1), Pushed, 0),
        (Some(1), Restocked, 0),
    ];
    explore(2, endings, |lane| {
        let block = lane.allocate();
        let popper = spawn(lane, Lane::pop);
        let pusher = spawn(lane, |lane| lane.free(block));
        let returned = lane.drain(Drain::All);
        let (popped, freed) = (popper.join().unwrap(), pusher.join().unwrap());
        (popped.map(|block| retire(lane, block)), freed, returned)
    });
}

/// The drain may find the list idle and close it only after the other thread has started on it.
#[test]
fn idle_drain_against_pop_and_push() {
    let endings = [(None, 1), (Some(Pushed), 0), (Some(Pushed), 1), (Some(Restocked), 0)];
    explore(1, endings, |lane| {
        warm_up::<1>(lane);
        assert_eq!(lane.drain(Drain::Idle), 0);
        let drainer = spawn(lane, |lane| lane.drain(Drain::Idle));
        let user = spawn(lane, |lane| lane.pop().map(|block| lane.free(block)));
        (user.join().unwrap(), drainer.join().unwrap())
    });
}

/// A pop reads slot 1 on top of slot 0. The slab goes back, and a new one takes its number, so
/// that slot 1 is on top again: at another address, and with slot 0 in use.
#[test]
fn slab_return_and_reuse_against_a_stale_pop() {
    explore(2, [None, Some(1), Some(3)], |lane| {
        let [first, second] = [lane.allocate(), lane.allocate()];
        let slots = [first.slot, second.slot];
        assert_eq!([lane.free(first), lane.free(second)], [Pushed; 2]);
        let popper = spawn(lane, Lane::pop);
        let recycler = spawn(lane, |lane| (lane.drain(Drain::All), lane.refill()));
        let (popped, (returned, kept)) = (popper.join().unwrap(), recycler.join().unwrap());
        assert_eq!(kept.slot, slots[0], "the slab's number was not used again");
        assert_eq!(retire(lane, kept), 2 * returned);
        popped.map(|block| retire(lane, block))
    });
}

/// A pop reads block 2 on top of block 1. Another thread takes both and puts back block 2.
#[test]
fn aba_on_the_top_block() {
    // Ends with the block that each thread kept.
    explore(3, [[0, 1], [1, 0], [2, 0], [2, 1]], |lane| {
        warm_up::<3>(lane);
        let slow = spawn(lane, Lane::allocate);
        let fast = spawn(lane, |lane| {
            let [top, below] = [lane.allocate(), lane.allocate()];
            lane.free(top);
            below
        });
        let kept = [slow.join().unwrap(), fast.join().unwrap()];
        let last = lane.allocate();
        lane.free(last);
        kept.map(|block| retire(lane, block))
    });
}

#[test]
fn close_against_a_last_free() {
    explore(2, [Pushed, Restocked], |lane| {
        let block = lane.allocate();
        let closer = spawn(lane, Lane::close);
        let freed = lane.free(block);
        closer.join().unwrap();
        freed
    });
}

#[test]
fn close_against_two_last_frees() {
    let endings = [[Pushed; 2], [Pushed, Restocked], [Restocked, Pushed], [Restocked; 2]];
    explore(2, endings, |lane| {
        let blocks = [lane.allocate(), lane.allocate()];
        let freers = blocks.map(|block| spawn(lane, |lane| lane.free(block)));
        lane.close();
        freers.map(|freer| freer.join().unwrap())
    });
}

/// An owner that is turned away falls back on the shared stack, and then on the lock.
#[test]
fn drain_against_the_owners_pop_and_push() {
    let endings = [(None, 1), (Some(Kept), 1), (Some(Pushed), 1), (Some(Restocked), 0)];
    explore(1, endings, |lane| {
        assert_eq!(lane.free_own(lane.allocate()), Kept);
        let drainer = spawn(lane, |lane| lane.drain(Drain::All));
        let owner = spawn(lane, |lane| lane.pop_own().map(|block| lane.free_own(block)));
        (owner.join().unwrap(), drainer.join().unwrap())
    });
}

/// Another thread drains the list and opens it again while the owner is on its way in.
#[test]
fn drain_and_refill_against_the_owners_pop() {
    explore(2, [None, Some(0), Some(1), Some(3)], |lane| {
        assert_eq!(lane.free_own(lane.allocate()), Kept);
        let recycler = spawn(lane, |lane| (lane.drain(Drain::All), lane.refill()));
        let owner = spawn(lane, Lane::pop_own);
        let (popped, (_, kept)) = (owner.join().unwrap(), recycler.join().unwrap());
        lane.free(kept);
        popped.map(|block| retire(lane, block))
    });
}

#[test]
fn the_owner_against_another_threads_free() {
    explore(2, [[0, 2], [0, 1]], |lane| {
        let [first, second] = [lane.allocate(), lane.allocate()];
        let other = spawn(lane, |lane| lane.free(second));
        assert_eq!(lane.free_own(first), Kept);
        let taken = [(); 2].map(|()| lane.pop_own().unwrap_or_else(|| lane.refill()));
        assert_eq!(other.join().unwrap(), Pushed);
        taken.map(|block| retire(lane, block))
    });
}

#[test]
fn close_against_the_owners_last_free() {
    explore(2, [Kept, Pushed, Restocked], |lane| {
        let block = lane.allocate();
        let closer = spawn(lane, Lane::close);
        let owner = spawn(lane, |lane| lane.free_own(block));
        closer.join().unwrap();
        owner.join().unwrap()
    });
}
