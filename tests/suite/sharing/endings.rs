//! Memory comes back once its last user is done, however that user goes.

use vmpool::testing::Probe;
use vmpool::{DeviceBuffer, Pool};

use super::one_process::{import, offer};
use crate::common::*;

#[test]
fn an_ended_import_is_no_longer_in_the_way_of_its_exporter() {
    let rig = Rig::new();
    let (pool, other) = (rig.limited(64 * MIB), rig.pool());
    for round in 0..200 {
        let mut buffer = pool.stream().alloc_dedicated(4 * MIB).unwrap();
        let imported = import(&other, offer(&mut buffer, 1)).unwrap();
        match round % 2 {
            0 => drop((imported, buffer)),
            _ => drop((buffer, imported)),
        }
        assert!(pool.stream().alloc::<u8>(64 * MIB).is_ok(), "round {round}");
    }
}

#[test]
fn an_import_that_ends_in_a_scope_is_given_back_as_the_scope_ends() {
    let rig = Rig::new();
    let (pool, other) = (rig.limited(4 * MIB), rig.pool());
    let mut buffer = pool.stream().alloc_dedicated(4 * MIB).unwrap();
    let imported = import(&other, offer(&mut buffer, 1)).unwrap();
    let scope = other.graph_memory().scope(other.stream()).unwrap();
    drop((buffer, imported));
    assert_eq!(pool.stats().waiting, 4 * MIB);
    drop(scope);
    assert!(pool.stream().alloc::<u8>(4 * MIB).is_ok());
}

/// The only block of a pool that has no other handle, with work on `user`'s stream.
fn last_block(rig: &Rig, probe: &Probe, user: &Pool) -> DeviceBuffer<u8> {
    let mut block = rig.probed(probe).build().unwrap().stream().alloc(8 * MIB).unwrap();
    block.on(user.stream()).unwrap().fill(1).unwrap();
    block
}

#[test]
fn a_pool_that_is_dropped_during_its_users_capture_gives_its_memory_back_afterwards() {
    let (rig, user) = Rig::with_pool();
    let probe = Probe::new();
    let block = last_block(&rig, &probe, &user);
    rig.capture(user.stream(), || {
        drop(block);
        assert!(probe.open_handles() > 0, "the fill may still be queued");
    });
    eventually(|| probe.open_handles() == 0);
    user.stream().synchronize().unwrap();
}

#[test]
fn a_pool_that_is_dropped_during_another_threads_scope_gives_its_memory_back_afterwards() {
    let (rig, user) = Rig::with_pool();
    let (probe, graph) = (Probe::new(), user.graph_memory());
    let blocker = rig.block(user.stream());
    let block = last_block(&rig, &probe, &user);
    let scope = on_new_thread(|| graph.scope(user.stream()).unwrap());
    drop(block);
    assert!(probe.open_handles() > 0);
    drop(scope);
    eventually(|| probe.open_handles() == 0);
    assert!(!blocker.holds(), "it has waited for the fill");
    user.stream().synchronize().unwrap();
}

#[test]
fn an_import_that_cannot_be_waited_for_as_its_pool_goes_is_given_back_afterwards() {
    let rig = Rig::new();
    let (pool, user, probe) = (rig.pool(), rig.pool(), Probe::new());
    let mut buffer = pool.stream().alloc_dedicated(4 * MIB).unwrap();
    let ticket = offer(&mut buffer, 1);
    let mut imported = import(&rig.probed(&probe).build().unwrap(), ticket).unwrap();
    imported.on(user.stream()).unwrap().fill(2).unwrap();
    rig.capture(user.stream(), || drop(imported));
    eventually(|| probe.open_handles() == 0);
    assert_all(&buffer, 2);
    drop(buffer);
    pool.trim().unwrap();
    assert_eq!(pool.stats().held, 0);
}
