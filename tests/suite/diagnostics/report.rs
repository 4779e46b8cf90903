//! The memory report. A GPU must have no other user.

use std::ptr::null_mut;

use vmpool::testing::{HostCard, Probe};
use vmpool::{Card, ErrorKind, MemoryKind, Report};

use crate::common::*;
use crate::cu;

fn card_of(rig: &Rig) -> Card {
    rig.host.clone().map_or_else(|| Card::new(0).unwrap(), Card::from)
}

#[track_caller]
fn checked(report: Report) -> Report {
    assert_eq!(report.parts().map(|(_, bytes)| bytes).sum::<i64>(), report.in_use, "{report}");
    report
}

/// A real driver spends a little of the card on page tables.
#[track_caller]
fn assert_near(bytes: i64, expected: usize) {
    assert!(bytes.abs_diff(expected as i64) <= 4 * MIB as u64, "{bytes} is not {expected}");
}

#[test]
fn every_kind_of_byte_is_itemised_and_they_add_up_to_what_the_card_says() {
    let (rig, pool) = Rig::with_pool();
    let (stream, recorded) = (pool.stream(), pool.create_stream().unwrap());
    let before = checked(pool.report().unwrap());
    let _reservation = stream.reserve(16 * MIB).unwrap();
    let [cached, lent] = [64 * MIB, 32 * MIB].map(|bytes| stream.alloc::<u8>(bytes).unwrap());
    let _odd = stream.alloc::<u8>(MIB + 1).unwrap();
    let _blocker = rig.block(&recorded);
    lent.record_use(&recorded).unwrap();
    drop((cached, lent));

    let after = checked(pool.report().unwrap());
    assert_eq!(after.free, rig.free() as i64);
    let change = checked(after - before);
    let expected = [MIB + 1, 511, 64 * MIB, 16 * MIB, 32 * MIB, MIB - 512, 0];
    let parts: Vec<_> = change.parts().take(7).map(|(_, bytes)| bytes as usize).collect();
    assert_eq!(parts, expected, "{change}");
    assert_near(change.other, 0);
    assert_eq!(change.free, -change.in_use);
}

#[test]
fn memory_of_other_pools_is_the_rest_with_a_pool_or_without() {
    let rig = Rig::new();
    let (card, pool, other) = (card_of(&rig), rig.pool(), rig.pool());
    let reports = || [card.report(), pool.report()].map(|report| checked(report.unwrap()));
    let before = reports();
    let _block = other.stream().alloc::<u8>(256 * MIB).unwrap();
    for (after, before) in reports().into_iter().zip(before) {
        assert_near((after - before).other, 256 * MIB);
        assert_eq!(after.live, 0);
    }
}

#[test]
fn pinned_memory_is_not_on_the_card() {
    let (rig, pool) = Rig::with(|builder| builder.memory(MemoryKind::Pinned));
    let before = pool.report().unwrap();
    let _buffer = pool.alloc_host::<u8>(32 * MIB).unwrap();
    let after = checked(pool.report().unwrap());
    assert_eq!((after.live, after.free), (0, rig.free() as i64));
    assert_near((after - before).in_use, 0);
}

#[test]
fn a_sleeping_pool_has_no_share() {
    let (_rig, pool) = Rig::with_pool();
    let _block = pool.stream().alloc::<u8>(64 * MIB).unwrap();
    let awake = pool.report().unwrap();
    put_to_sleep(&pool, vmpool::Sleep::DiscardContents).unwrap();
    let change = checked(awake - checked(pool.report().unwrap()));
    assert_eq!(change.live, 64 * MIB as i64);
    assert_near(change.other, 0);
}

#[test]
fn a_report_prints_as_a_table_with_estimates_labelled_and_changes_signed() {
    let card = HostCard::new(GIB);
    let [pool, other] = [(); 2].map(|()| host_pool(card.clone()));
    let empty = pool.report().unwrap();
    let _blocks = [&pool, &other].map(|pool| pool.stream().alloc::<u8>(6 * MIB).unwrap());
    let report = pool.report().unwrap();
    let table = "\
in use        12.00 MiB
  live         6.00 MiB  asked for and still held
  other        6.00 MiB  estimate: context, libraries, other pools and processes
free        1012.00 MiB";
    assert_eq!(report.to_string(), table);
    let change = (report - empty).to_string();
    assert!(change.contains("live        +6.00 MiB") && change.ends_with("-12.00 MiB"), "{change}");
}

#[test]
fn failures_are_errors() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).build().unwrap();
    probe.fail_nth(0);
    assert_eq!(pool.report().unwrap_err().driver_call(), Some(("cuMemGetInfo", 999)));
    // SAFETY: null is refused.
    let error = unsafe { pool.card().stack_cost(null_mut()) }.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidRequest);
    assert_eq!(pool.card().shrink_stacks(usize::MAX).unwrap(), 0);
}

#[test]
fn a_host_card_has_no_stacks() {
    let pool = host_pool(HostCard::new(GIB));
    assert_eq!((pool.card().stack_limit().unwrap(), pool.report().unwrap().stacks), (0, 0));
}

#[test]
#[ignore = "needs a GPU"]
fn a_deep_stack_is_foreseen_attributed_and_given_back() {
    let rig = Rig::cuda();
    let pool = rig.pool();
    let (card, mut word) = (pool.card(), pool.stream().alloc_from(&[8192 + 77_u32]).unwrap());
    let usual = card.stack_limit().unwrap();
    let source = concat!(include_str!("deep_stack.ptx"), "\0").as_ptr().cast();
    let module = cu!(cuModuleLoadData(module, source) => module);
    let kernel = cu!(cuModuleGetFunction(kernel, module, c"deep_stack".as_ptr()) => kernel);
    // SAFETY: the module is loaded.
    let cost = || unsafe { card.stack_cost(kernel) }.unwrap();
    let (foreseen, before) = (cost(), checked(pool.report().unwrap()));

    let mut address = word.as_mut_slice().address();
    let (stream, mut arguments) = (pool.stream().as_raw(), [(&raw mut address).cast()]);
    cu!(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments.as_mut_ptr(), null_mut()));
    assert_eq!(word.get(0).unwrap(), 77);
    let jump = checked(pool.report().unwrap()) - before;
    assert!(card.stack_limit().unwrap() >= 32 * KIB && cost() == 0);

    let returned = card.shrink_stacks(usual).unwrap();
    println!("{before}\n{jump}\nforeseen {foreseen}, took {}, returned {returned}", jump.in_use);
    for bytes in [foreseen as i64, jump.stacks, returned as i64] {
        assert!(bytes.abs_diff(jump.in_use) < jump.in_use as u64 / 50, "{bytes}\n{jump}");
    }
    assert_near((pool.report().unwrap() - before).in_use, 0);
    cu!(cuModuleUnload(module));
}
