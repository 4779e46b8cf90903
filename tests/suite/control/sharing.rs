//! Pools that give each other their cache. `cli/tests/run/control.rs` has those that are stopped or
//! killed.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use vmpool::testing::HostCard;
use vmpool::{Arena, DeviceVec, ErrorKind, MemoryKind, Pool, PoolBuilder, Sleep};

use crate::common::processes::{Link, in_two_processes};
use crate::common::*;

const CARD: usize = 1000 * MIB;
const MOST: usize = 600 * MIB;

fn sharing(card: &HostCard) -> PoolBuilder {
    Pool::builder().host(card.clone()).share(true)
}

/// A pool with most of its card in its cache.
fn hoarding(builder: PoolBuilder) -> Pool {
    let pool = builder.build().unwrap();
    drop(pool.stream().alloc::<u8>(MOST).unwrap());
    pool
}

#[test]
fn two_pools_take_turns_with_most_of_the_card() {
    let card = HostCard::new(CARD);
    let pools = [(); 2].map(|()| sharing(&card).build().unwrap());
    let kept = pools.each_ref().map(|pool| pool.stream().alloc_from(&[7_u8; KIB]).unwrap());
    for pool in pools.iter().cycle().take(4) {
        drop(pool.stream().alloc::<u8>(MOST).unwrap());
        pool.stream().synchronize().unwrap();
    }
    DeviceVec::<u8>::new(pools[0].stream()).reserve(MOST).unwrap();
    Arena::new(pools[1].stream()).alloc::<u8>(MOST).unwrap();
    kept.iter().for_each(|buffer| assert_all(buffer, 7));
    pools.iter().for_each(check);
}

#[test]
fn memory_that_wakes_gets_a_neighbours_cache() {
    let card = HostCard::new(CARD);
    let pool = sharing(&card).build().unwrap();
    let tag = pool.tag("weights").unwrap();
    let _weights = tag.stream(pool.stream()).unwrap().alloc::<u8>(MOST).unwrap();
    for is_whole_pool in [false, true] {
        put_tag_to_sleep(&tag, Sleep::DiscardContents).unwrap();
        if is_whole_pool {
            put_to_sleep(&pool, Sleep::DiscardContents).unwrap();
        }
        let neighbour = hoarding(sharing(&card));
        tag.wake().unwrap();
        assert_eq!([pool.stats().held, neighbour.stats().held], [MOST, 0]);
    }
}

#[test]
fn only_pools_that_share_one_card_give_or_get() {
    let card = HostCard::new(CARD);
    let apart = || Pool::builder().host(card.clone()).remote_control(true);
    let elsewhere = hoarding(sharing(&card.add_peer(CARD).unwrap()));
    for (giver, taker) in [(apart(), sharing(&card)), (sharing(&card), apart())] {
        let (giver, taker) = (hoarding(giver), taker.build().unwrap());
        assert_fails(taker.stream().alloc::<u8>(MOST), ErrorKind::CardFull);
        assert_eq!([giver.stats().held, elsewhere.stats().held], [MOST; 2]);
    }
}

#[test]
fn nobody_is_asked_in_vain_or_for_a_request_that_may_not_wait() {
    let card = HostCard::new(CARD);
    let (giver, taker) = (hoarding(sharing(&card)), sharing(&card).build().unwrap());
    let limited = sharing(&card).limit(8 * MIB).build().unwrap();
    assert_fails(limited.stream().alloc::<u8>(10 * MIB), ErrorKind::Limit);
    assert_fails(taker.stream().try_alloc::<u8>(MOST), ErrorKind::CardFull);
    drop([(); 2].map(|()| taker.stream().alloc::<u8>(150 * MIB).unwrap()));
    let _live = taker.stream().alloc::<u8>(350 * MIB).unwrap();
    assert_fails(taker.stream().alloc::<u8>(700 * MIB), ErrorKind::CardFull);
    assert_eq!(giver.stats().held, MOST);
}

#[test]
fn neighbours_are_asked_before_callbacks_and_overflow() {
    static WAS_CALLED: AtomicBool = AtomicBool::new(false);
    let card = HostCard::new(CARD);
    let (_giver, taker) = (hoarding(sharing(&card)), sharing(&card).overflow(GIB).build().unwrap());
    let _hook = taker.on_out_of_memory(|_| WAS_CALLED.swap(true, Relaxed));
    let _block = taker.stream().alloc::<u8>(MOST).unwrap();
    assert_eq!((WAS_CALLED.load(Relaxed), taker.stats().overflow), (false, 0));
}

#[test]
fn a_neighbour_keeps_what_is_live_or_in_use_by_queued_work() {
    let card = HostCard::new(CARD);
    let [giver, taker] = [(); 2].map(|()| sharing(&card).build().unwrap());
    let block = giver.stream().alloc::<u8>(MOST).unwrap();
    assert_fails(taker.stream().alloc::<u8>(MOST), ErrorKind::CardFull);
    let gate = card.block(giver.stream()).unwrap();
    drop(block);
    assert_fails(taker.stream().alloc::<u8>(MOST), ErrorKind::CardFull);
    assert!(gate.is_closed());
    drop(gate);
    taker.stream().alloc::<u8>(MOST).unwrap();
}

#[test]
fn pools_that_ask_at_the_same_moment_all_get_a_third_ones_cache() {
    for _ in 0..20 {
        let (card, start) = (HostCard::new(CARD), Barrier::new(2));
        let _giver = hoarding(sharing(&card));
        let job = || {
            let pool = sharing(&card).build().unwrap();
            start.wait();
            pool.stream().alloc::<u8>(450 * MIB).unwrap()
        };
        let blocks =
            thread::scope(|it| [it.spawn(job), it.spawn(job)].map(|it| it.join().unwrap()));
        eventually(|| card.in_use() == blocks.iter().map(|it| it.len()).sum());
    }
}

#[test]
fn a_pool_that_has_no_cache_of_the_card_to_give_cannot_share() {
    let card = HostCard::new(CARD);
    for builder in [sharing(&card).fixed(8 * MIB), sharing(&card).memory(MemoryKind::Pinned)] {
        assert_fails(builder.build(), ErrorKind::Unsupported);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn two_processes_that_each_need_most_of_the_card_both_finish() {
    let job = |turn: usize| {
        move |rig: Rig, link: Link| {
            // Processes have no host card in common.
            let rig = if on_gpu() { rig } else { Rig::cuda() };
            let pool = rig.builder().share(true).build().unwrap();
            let most = pool.stats().limit / 10 * 6;
            for round in 0..4 {
                link.meet();
                if round % 2 == turn {
                    assert!(round == 0 || rig.free() < most, "the other has it in its cache");
                    let mut block = pool.stream().alloc::<u8>(most).unwrap();
                    block.set(most - 1, round as u8).unwrap();
                    assert_eq!(block.get(most - 1).unwrap(), round as u8);
                }
            }
            link.meet();
            check(&pool);
        }
    };
    in_two_processes(job(0), job(1));
}
