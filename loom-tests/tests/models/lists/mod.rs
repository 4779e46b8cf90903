//! Races on one list, in states that a whole pool reaches only by a long way round.

mod memory;
mod slabs;

use std::fmt::Debug;
use std::rc::Rc;

use loom::thread::JoinHandle;

use self::memory::BLOCK;
use self::slabs::Freed::{Kept, Pushed, Restocked};
use self::slabs::{Block, Slabs};
use crate::small::Drain;

/// Runs `model` on a new list in each execution. It must free every block that it takes.
fn explore<T, const N: usize>(slab_blocks: usize, endings: [T; N], model: fn(&Rc<Slabs>) -> T)
where
    T: Debug + Ord + Send + 'static,
{
    crate::explore(endings, move || {
        let slabs = Rc::new(Slabs::new(slab_blocks));
        let ending = model(&slabs);
        slabs.drain(Drain::All);
        assert!(slabs.memory.is_unmapped(), "a slab never went back");
        ending
    });
}

/// loom's threads share one real thread, so an `Rc` will do, and it orders nothing between them.
fn spawn<T: 'static>(slabs: &Rc<Slabs>, work: impl FnOnce(&Slabs) -> T + 'static) -> JoinHandle<T> {
    let slabs = Rc::clone(slabs);
    loom::thread::spawn(move || work(&slabs))
}

/// Frees a block, and says which it was, counted from the start of memory.
fn retire(slabs: &Slabs, block: Block) -> usize {
    let number = block.address / BLOCK;
    slabs.free(block);
    number
}

/// Leaves the first `N` blocks on the list, with the last on top.
fn warm_up<const N: usize>(slabs: &Slabs) {
    for block in [(); N].map(|()| slabs.allocate()) {
        assert_eq!(slabs.free(block), Pushed);
    }
}

#[test]
fn two_warm_allocations_never_share_a_block() {
    explore(2, [[0, 1], [1, 0]], |slabs| {
        warm_up::<2>(slabs);
        let other = spawn(slabs, Slabs::allocate);
        [slabs.allocate(), other.join().unwrap()].map(|block| retire(slabs, block))
    });
}

#[test]
fn two_cold_allocations_never_share_a_block() {
    // The loser pops from the winner's slab, or has already missed and adds its own.
    explore(2, [[0, 1], [0, 2], [1, 0], [2, 0]], |slabs| {
        let other = spawn(slabs, Slabs::allocate);
        [slabs.allocate(), other.join().unwrap()].map(|block| retire(slabs, block))
    });
}

#[test]
fn free_against_free() {
    explore(2, [[0, 1], [1, 0]], |slabs| {
        let [first, second] = [slabs.allocate(), slabs.allocate()];
        let other = spawn(slabs, |slabs| slabs.free(second));
        assert_eq!([slabs.free(first), other.join().unwrap()], [Pushed; 2]);
        [slabs.allocate(), slabs.allocate()].map(|block| retire(slabs, block))
    });
}

#[test]
fn a_cross_thread_free_publishes_the_contents() {
    explore(1, [None, Some(7)], |slabs| {
        let block = slabs.allocate();
        let writer = spawn(slabs, |slabs| {
            slabs.memory.replace(block.address, 7);
            slabs.free(block)
        });
        let reader = spawn(slabs, |slabs| {
            let block = slabs.pop()?;
            let contents = slabs.memory.replace(block.address, 0);
            slabs.free(block);
            Some(contents)
        });
        assert_eq!(writer.join().unwrap(), Pushed);
        reader.join().unwrap()
    });
}

/// A pop releases nothing, so the free of the block below has to reach its new user through one.
#[test]
fn a_free_is_published_through_another_threads_pop() {
    explore(2, [[None, None], [None, Some(0)], [None, Some(1)], [Some(0), Some(1)]], |slabs| {
        let [first, second] = [slabs.allocate(), slabs.allocate()];
        let poppers = [spawn(slabs, Slabs::pop), spawn(slabs, Slabs::pop)];
        slabs.free(first);
        slabs.free(second);
        let mut popped = poppers.map(|popper| popper.join().unwrap());
        popped.sort_by_key(|block| block.as_ref().map(|block| block.address));
        popped.map(|block| block.map(|block| retire(slabs, block)))
    });
}

#[test]
fn refill_against_pop() {
    // The refill keeps block 0, and pushes 2 and then 1.
    explore(3, [None, Some(1), Some(2)], |slabs| {
        let popper = spawn(slabs, Slabs::pop);
        let kept = slabs.refill();
        let popped = popper.join().unwrap();
        assert_eq!(retire(slabs, kept), 0);
        popped.map(|block| retire(slabs, block))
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
    explore(2, endings, |slabs| {
        let block = slabs.allocate();
        let popper = spawn(slabs, Slabs::pop);
        let pusher = spawn(slabs, |slabs| slabs.free(block));
        let returned = slabs.drain(Drain::All);
        let (popped, freed) = (popper.join().unwrap(), pusher.join().unwrap());
        (popped.map(|block| retire(slabs, block)), freed, returned)
    });
}

/// The drain may find the list idle and close it only after the other thread has started on it.
#[test]
fn idle_drain_against_pop_and_push() {
    let endings = [(None, 1), (Some(Pushed), 0), (Some(Pushed), 1), (Some(Restocked), 0)];
    explore(1, endings, |slabs| {
        warm_up::<1>(slabs);
        assert_eq!(slabs.drain(Drain::Idle), 0);
        let drainer = spawn(slabs, |slabs| slabs.drain(Drain::Idle));
        let user = spawn(slabs, |slabs| slabs.pop().map(|block| slabs.free(block)));
        (user.join().unwrap(), drainer.join().unwrap())
    });
}

/// A pop reads slot 1 on top of slot 0. The slab goes back, and a new one takes its number, so
/// that slot 1 is on top again: at another address, and with slot 0 in use.
#[test]
fn slab_return_and_reuse_against_a_stale_pop() {
    explore(2, [None, Some(1), Some(3)], |slabs| {
        let [first, second] = [slabs.allocate(), slabs.allocate()];
        let slots = [first.slot, second.slot];
        assert_eq!([slabs.free(first), slabs.free(second)], [Pushed; 2]);
        let popper = spawn(slabs, Slabs::pop);
        let recycler = spawn(slabs, |slabs| (slabs.drain(Drain::All), slabs.refill()));
        let (popped, (returned, kept)) = (popper.join().unwrap(), recycler.join().unwrap());
        assert_eq!(kept.slot, slots[0], "the slab's number was not used again");
        assert_eq!(retire(slabs, kept), 2 * returned);
        popped.map(|block| retire(slabs, block))
    });
}

/// A pop reads block 2 on top of block 1. Another thread takes both and puts back block 2.
#[test]
fn aba_on_the_top_block() {
    // Ends with the block that each thread kept.
    explore(3, [[0, 1], [1, 0], [2, 0], [2, 1]], |slabs| {
        warm_up::<3>(slabs);
        let slow = spawn(slabs, Slabs::allocate);
        let fast = spawn(slabs, |slabs| {
            let [top, below] = [slabs.allocate(), slabs.allocate()];
            slabs.free(top);
            below
        });
        let kept = [slow.join().unwrap(), fast.join().unwrap()];
        let last = slabs.allocate();
        slabs.free(last);
        kept.map(|block| retire(slabs, block))
    });
}

/// An owner that is turned away falls back on the shared stack, and then on the lock.
#[test]
fn drain_against_the_owners_pop_and_push() {
    let endings = [(None, 1), (Some(Kept), 1), (Some(Pushed), 1), (Some(Restocked), 0)];
    explore(1, endings, |slabs| {
        assert_eq!(slabs.free_own(slabs.allocate()), Kept);
        let drainer = spawn(slabs, |slabs| slabs.drain(Drain::All));
        let owner = spawn(slabs, |slabs| slabs.pop_own().map(|block| slabs.free_own(block)));
        (owner.join().unwrap(), drainer.join().unwrap())
    });
}

/// Another thread drains the list and opens it again while the owner is on its way in.
#[test]
fn drain_and_refill_against_the_owners_pop() {
    explore(2, [None, Some(0), Some(1), Some(3)], |slabs| {
        assert_eq!(slabs.free_own(slabs.allocate()), Kept);
        let recycler = spawn(slabs, |slabs| (slabs.drain(Drain::All), slabs.refill()));
        let owner = spawn(slabs, Slabs::pop_own);
        let (popped, (_, kept)) = (owner.join().unwrap(), recycler.join().unwrap());
        slabs.free(kept);
        popped.map(|block| retire(slabs, block))
    });
}

#[test]
fn the_owner_against_another_threads_free() {
    explore(2, [[0, 2], [0, 1]], |slabs| {
        let [first, second] = [slabs.allocate(), slabs.allocate()];
        let other = spawn(slabs, |slabs| slabs.free(second));
        assert_eq!(slabs.free_own(first), Kept);
        let taken = [(); 2].map(|()| slabs.pop_own().unwrap_or_else(|| slabs.refill()));
        assert_eq!(other.join().unwrap(), Pushed);
        taken.map(|block| retire(slabs, block))
    });
}
