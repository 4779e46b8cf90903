//! What `vmpool top`, `trim` and `limit` do to a pool. Each case has a process to itself, and gives
//! orders to that alone.

use std::{fs, process};

use vmpool::internal::{PoolStatus, RemotePool};
use vmpool::testing::{HostCard, Probe};
use vmpool::{ErrorKind, Pool, PoolBuilder, Sleep};

use crate::common::processes::in_own_processes;
use crate::common::*;

fn pools_of(process: u32) -> Vec<RemotePool> {
    RemotePool::all().unwrap().into_iter().filter(|pool| pool.process() == process).collect()
}

/// The pool, and the same from outside.
fn controlled(builder: PoolBuilder) -> (Pool, RemotePool) {
    let pool = builder.remote_control(true).build().unwrap();
    (pool, pools_of(process::id()).pop().unwrap())
}

fn status(remote: RemotePool) -> PoolStatus {
    remote.status().wait().unwrap()
}

/// Leaves that much in the pool's cache, with no work queued on it.
fn fill_cache(pool: &Pool, size: usize) {
    drop(pool.stream().alloc::<u8>(size).unwrap());
    pool.stream().synchronize().unwrap();
}

#[test]
fn a_pool_is_listed_only_if_it_asks_and_only_while_it_lives() {
    in_own_processes(1, |rig| {
        let (_hidden, probe) = (rig.pool(), Probe::new());
        assert_eq!(pools_of(process::id()), []);
        let (pool, remote) = controlled(rig.probed(&probe).limit(GIB));
        let buffer = pool.stream().alloc::<u8>(3 * MIB).unwrap();
        let PoolStatus { program, live, held, limit, .. } = status(remote);
        assert_eq!((live, held, limit), (3 * MIB, 4 * MIB, Some(GIB)));
        assert_eq!(program + "\n", fs::read_to_string("/proc/self/comm").unwrap());
        assert!(!remote.shares());

        drop(pool);
        assert_eq!(status(remote).live, 3 * MIB);
        drop(buffer);
        assert_eq!((probe.open_handles(), pools_of(process::id())), (0, Vec::new()));
        assert_fails(remote.status().wait(), ErrorKind::Gone);
    });
}

#[test]
fn pools_on_one_card_name_it_alike() {
    in_own_processes(1, |rig| {
        let card = HostCard::new(GIB);
        let others = [card.add_peer(GIB).unwrap(), card].map(|it| Pool::builder().host(it));
        let pools = [rig.builder(), rig.builder()].into_iter().chain(others).map(controlled);
        let pools: Vec<_> = pools.collect();
        let mut cards: Vec<_> = pools.iter().map(|(_, remote)| remote.card()).collect();
        assert_eq!(cards[0], cards[1]);
        cards.dedup();
        assert_eq!(cards.len(), 3);
    });
}

#[test]
fn a_sleeping_pool_says_so_and_is_left_alone() {
    in_own_processes(1, |rig| {
        let (pool, remote) = controlled(rig.builder());
        let buffer = pool.stream().alloc_from(&[7_u8; KIB]).unwrap();
        put_to_sleep(&pool, Sleep::KeepContents).unwrap();
        let asleep = remote.trim().wait().unwrap();
        assert_eq!((asleep.released, asleep.sleeping_tags.len()), (0, 1));
        pool.wake().unwrap();
        assert!(status(remote).sleeping_tags.is_empty());
        let [_awake, weights] = ["cache", "weights"].map(|name| pool.tag(name).unwrap());
        put_tag_to_sleep(&weights, Sleep::KeepContents).unwrap();
        assert_eq!(status(remote).sleeping_tags, ["weights"]);
        assert_all(&buffer, 7);
    });
}

#[test]
fn a_trim_gives_back_all_but_what_is_live() {
    in_own_processes(1, |rig| {
        let (pool, remote) = controlled(rig.builder());
        let _live = pool.stream().alloc::<u8>(4 * MIB).unwrap();
        drop(pool.stream().alloc::<u8>(KIB).unwrap());
        fill_cache(&pool, 64 * MIB);
        let before = pool.stats().held;
        let PoolStatus { released, held, cache, .. } = remote.trim().wait().unwrap();
        assert_eq!((released, held, cache), (before - 4 * MIB, 4 * MIB, 0));
        check(&pool);
    });
}

#[test]
fn a_trim_that_waits_for_the_gpu_holds_up_nobody_and_keeps_no_pool_alive() {
    in_own_processes(1, |_| {
        let (card, probe) = (HostCard::new(GIB), Probe::new());
        let (pool, remote) = controlled(Pool::builder().host(card.clone()).probe(probe.clone()));
        let shared = pool.stream().alloc_dedicated::<u8>(2 * MIB).unwrap();
        let trim_behind_a_gate = |size| {
            let gate = card.block(pool.stream()).unwrap();
            drop(pool.stream().alloc::<u8>(size).unwrap());
            let (calls, trim) = (probe.calls(), remote.trim());
            eventually(|| probe.calls() > calls);
            (gate, trim)
        };
        let ticket = shared.export().unwrap();
        let (gate, trim) = trim_behind_a_gate(64 * MIB);
        assert_eq!(status(remote).held, 66 * MIB);
        let other = host_pool(HostCard::new(GIB));
        // SAFETY: nothing touches the memory.
        drop(unsafe { other.stream().import::<u8>(&ticket) }.unwrap());
        assert!(gate.is_closed());
        drop(gate);
        assert_eq!(trim.wait().unwrap().released, 64 * MIB);

        let (_gate, trim) = trim_behind_a_gate(8 * MIB);
        drop((shared, pool));
        assert_eq!(card.in_use(), 0);
        assert_fails(trim.wait(), ErrorKind::Gone);
    });
}

#[test]
fn a_trim_leaves_a_capture_whole() {
    in_own_processes(1, |rig| {
        let (pool, remote) = controlled(rig.builder());
        let ([capturing, idle], mut buffer) = (new_streams(&pool), None);
        drop(idle.alloc::<u8>(64 * MIB).unwrap());
        idle.synchronize().unwrap();
        let memory = pool.graph_memory();
        let scope = memory.scope(&capturing).unwrap();
        let graph = rig.capture(&capturing, || {
            buffer.insert(capturing.alloc::<u8>(KIB).unwrap()).fill(9).unwrap();
            assert!(remote.trim().wait().unwrap().released >= 32 * MIB);
        });
        drop(scope);
        graph.launch(&capturing);
        assert_all(&buffer.unwrap(), 9);
    });
}

#[test]
fn a_limit_from_outside_binds_and_never_exceeds_the_first() {
    in_own_processes(1, |rig| {
        let (pool, remote) = controlled(rig.builder().limit(128 * MIB));
        let _live = pool.stream().alloc::<u8>(16 * MIB).unwrap();
        fill_cache(&pool, 64 * MIB);
        let lowered = remote.set_limit(8 * MIB).wait().unwrap();
        assert_eq!((lowered.limit, lowered.held), (Some(8 * MIB), 16 * MIB));
        assert_eq!((pool.limit(), pool.stats().limit), (Some(8 * MIB), 8 * MIB));
        assert_fails(pool.stream().alloc::<u8>(2 * MIB), ErrorKind::Limit);

        assert_eq!(remote.set_limit(GIB).wait().unwrap().limit, Some(128 * MIB));
        pool.stream().alloc::<u8>(112 * MIB).unwrap();
        pool.set_limit(64 * MIB).unwrap();
        assert_eq!(status(remote).limit, Some(64 * MIB));
    });
}

#[test]
fn a_fixed_pool_keeps_its_memory_and_its_limit() {
    in_own_processes(1, |rig| {
        let (_pool, remote) = controlled(rig.builder().fixed(8 * MIB));
        assert_eq!(remote.trim().wait().unwrap().held, 8 * MIB);
        let refusal = remote.set_limit(4 * MIB).wait().unwrap_err();
        assert_eq!(refusal.to_string(), "a fixed pool cannot change its limit");
    });
}

/// Runs `case` in a forked child, which says whether it passed.
fn in_forked_child(case: impl FnOnce() -> bool) {
    // SAFETY: the child uses only pools on host cards, and exits without its parent's handlers.
    let status = unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::_exit(i32::from(!case()));
        }
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);
}

#[test]
fn only_a_child_that_is_forked_before_any_pool_can_listen() {
    in_own_processes(1, |_| {
        let builder = || Pool::builder().host(HostCard::new(GIB));
        in_forked_child(|| {
            let (_pool, remote) = controlled(builder().limit(8 * MIB));
            status(remote).limit == Some(8 * MIB)
        });
        let (pool, remote) = controlled(builder());
        let mut pool = Some(pool);
        in_forked_child(|| {
            drop(pool.take());
            let unlisted = builder().remote_control(true).build().unwrap();
            let errors = [unlisted.take_error(), builder().share(true).build().err()];
            errors.iter().all(|it| it.as_ref().is_some_and(|it| it.kind() == ErrorKind::Forked))
                && pools_of(process::id()).is_empty()
        });
        assert_eq!(status(remote).held, 0);
    });
}
