//! Each way to fail has its own error, and costs nothing.

use vmpool::testing::HostCard;
use vmpool::{DeviceVec, ErrorKind, Pool};

use crate::common::*;

#[test]
fn the_limit_the_card_addresses_and_nonsense_are_told_apart() {
    let rig = Rig::new();
    let (limited, open) = (rig.limited(GIB), rig.pool());
    let kind = |pool: &Pool, bytes| pool.stream().alloc::<u8>(bytes).unwrap_err().kind();
    assert_eq!(kind(&limited, GIB + 1), ErrorKind::Limit);
    assert_eq!(kind(&open, rig.free() + 4 * MIB), ErrorKind::CardFull);
    assert_eq!(kind(&open, isize::MAX as usize), ErrorKind::CardFull);
    assert_eq!(kind(&open, usize::MAX), ErrorKind::InvalidRequest);
    for max in [1 << 60, isize::MAX as usize] {
        assert_fails(
            DeviceVec::<u8>::with_max_capacity(open.stream(), max),
            ErrorKind::AddressSpace,
        );
    }
    for align in [0, 3, usize::MAX, 1 << 63] {
        assert_fails(open.stream().alloc_aligned::<u8>(1, align), ErrorKind::InvalidRequest);
    }
    assert_fails(open.stream().alloc::<u64>(usize::MAX / 4), ErrorKind::InvalidRequest);
    assert_eq!((limited.stats().held, open.stats().held), (0, 0));
}

#[test]
fn a_hopeless_request_fails_at_once_and_flushes_no_cache() {
    let (_rig, pool) = Rig::with_limit(GIB);
    let _live = pool.stream().alloc::<u8>(600 * MIB).unwrap();
    drop([KIB, 100 * MIB].map(|size| pool.stream().alloc::<u8>(size).unwrap()));
    let before = pool.stats();
    let error = pool.stream().alloc::<u8>(500 * MIB).unwrap_err();
    let shortage = error.shortage().unwrap();
    assert_eq!(
        (shortage.requested, shortage.live, shortage.held),
        (500 * MIB, 600 * MIB, before.held)
    );
    assert_eq!(pool.stats(), before);
}

#[test]
fn headroom_stays_free_on_the_card() {
    let rig = Rig::new();
    let headroom = rig.free() - GIB;
    let pool = rig.builder().headroom(headroom).build().unwrap();
    let blocks: Vec<_> = std::iter::from_fn(|| pool.stream().alloc::<u8>(100 * MIB).ok()).collect();
    assert_eq!(blocks.len(), 10);
    assert!(rig.free() >= headroom);
}

#[test]
fn a_card_that_others_have_filled_is_still_stitched_from() {
    let rig = Rig::new();
    let (pool, other) = (rig.pool(), rig.pool());
    let alloc = |mib| pool.stream().alloc::<u8>(mib * MIB);
    let (_big, a, _wall, b) = (alloc(16 << 10), alloc(64), alloc(64), alloc(64));
    let _rest = other.stream().alloc::<u8>(rig.free() - 16 * MIB).unwrap();
    drop((a, b));
    Stamped::over(alloc(128).unwrap(), 1).unwrap().verify();
    assert_fails(alloc(200), ErrorKind::CardFull);
}

#[test]
fn bad_settings_are_refused() {
    let rig = Rig::new();
    let builders = [
        rig.builder().limit(0),
        rig.builder().max_chunk(MIB),
        rig.builder().limit(GIB).premap(2 * GIB),
        rig.builder().premap(usize::MAX),
        rig.builder().fixed(0),
    ];
    for builder in builders {
        assert_fails(builder.build(), ErrorKind::InvalidRequest);
    }
    assert_fails(rig.builder().premap(1 << 40).build(), ErrorKind::CardFull);
}

#[test]
fn a_pool_never_falls_back_to_the_host() {
    let error = Pool::new(u32::MAX).unwrap_err();
    let has_gpu = Pool::new(0).is_ok();
    assert!(has_gpu || !on_gpu());
    assert_eq!(error.kind(), if has_gpu { ErrorKind::InvalidRequest } else { ErrorKind::NoDriver });
}

#[test]
fn a_boundless_card_still_refuses_absurd_sizes() {
    let pool = host_pool(HostCard::new(usize::MAX));
    assert!(pool.stream().alloc::<u8>(1 << 50).unwrap_err().is_out_of_memory());
}

#[test]
fn three_pools_share_a_small_address_space() {
    let card = HostCard::new(80 * GIB).with_address_space(16 * GIB);
    let pools = [(); 3].map(|()| host_pool(card.clone()));
    let fill = |pool: &Pool| {
        (0..4).map(|n| Stamped::new(pool.stream(), GIB, n).unwrap()).collect::<Vec<_>>()
    };
    let blocks = pools.each_ref().map(fill);
    blocks.iter().flatten().for_each(Stamped::verify);
    let more = || pools[0].stream().alloc::<u8>(5 * GIB);
    assert_fails(more(), ErrorKind::AddressSpace);
    let [first, ..] = blocks;
    drop(first);
    more().expect("idle addresses are given back to make room");
}

#[test]
fn a_request_beyond_the_limit_or_the_card_is_told_that_it_can_never_fit() {
    let rig = Rig::new();
    let text = |pool: &Pool, bytes| pool.stream().alloc::<u8>(bytes).unwrap_err().to_string();
    let limited = rig.limited(2 * GIB);
    for hopeless in [text(&limited, 3 * GIB), text(&rig.pool(), 4096 * GIB)] {
        assert!(hopeless.contains("never fit") && !hopeless.contains("Free some"), "{hopeless}");
    }
    let _live = limited.stream().alloc::<u8>(GIB).unwrap();
    assert!(text(&limited, 2 * GIB).contains("Free some"));
}

#[test]
fn a_reservation_that_holds_the_memory_is_named() {
    let (_rig, pool) = Rig::with_limit(128 * MIB);
    let _reservation = pool.stream().reserve(100 * MIB).unwrap();
    let text = pool.stream().alloc::<u8>(64 * MIB).unwrap_err().to_string();
    assert!(text.contains("100.00 MiB are free but set aside for a reservation"), "{text}");
}

#[test]
fn vectors_that_fail_together_report_what_they_lack_together() {
    let (_rig, pool) = Rig::with_limit(GIB);
    let mut vecs = [(); 32].map(|()| DeviceVec::<u32>::new(pool.stream()));
    let error = DeviceVec::reserve_all(&mut vecs, 16 * MIB).unwrap_err();
    assert_eq!(error.shortage().unwrap().requested, 2 * GIB);
}

#[test]
fn a_fixed_size_wins_over_a_premap_in_either_order() {
    let rig = Rig::new();
    let (fixed, premap) = (256 * MIB, 16 * MIB);
    for builder in
        [rig.builder().fixed(fixed).premap(premap), rig.builder().premap(premap).fixed(fixed)]
    {
        assert_eq!(builder.build().unwrap().stats().held, fixed);
    }
}
