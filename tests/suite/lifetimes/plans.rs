//! Plans placed in a pool.

use std::sync::Arc;
use std::time::Duration;

use vmpool::plan::{BufferId, Lifetimes, Placed, Plan};
use vmpool::testing::HostCard;
use vmpool::{ErrorKind, Stream};

use crate::common::*;

/// Two large buffers that share bytes, and a small one that is live with each.
fn pipeline() -> (Plan, [BufferId; 3]) {
    let mut lifetimes = Lifetimes::new();
    let buffers = [(0..2, 4 * MIB), (1..3, 1000), (2..4, 4 * MIB)];
    let ids = buffers.map(|(steps, size)| lifetimes.add(steps, size as u64, 4).unwrap());
    (lifetimes.solve(Duration::MAX).unwrap(), ids)
}

#[test]
fn a_plan_is_placed_on_anything_that_derefs_to_a_stream() {
    let pool = host_pool(HostCard::new(64 * MIB));
    let (plan, _) = pipeline();
    let place: fn(&Plan, &Stream) -> vmpool::Result<Placed> = Plan::place;
    place(&plan, pool.stream()).unwrap();
    plan.place(&&Arc::new(pool.stream().clone())).unwrap();
}

#[test]
fn every_buffer_keeps_its_contents_throughout_its_lifetime() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut lifetimes = Lifetimes::new();
    let mut buffers = Vec::new();
    for value in 0..120u8 {
        let (lower, alignment) = (rng.u64(..20), 1 << rng.u32(..14));
        let (steps, size) = (lower..lower + rng.u64(1..8), rng.u64(..20_000));
        let id = lifetimes.add(steps.clone(), size, alignment).unwrap();
        buffers.push((id, steps, size, alignment, value));
    }
    let plan = lifetimes.solve(Duration::from_millis(50)).unwrap();
    assert!(2 * plan.peak_bytes() < buffers.iter().map(|buffer| buffer.2).sum());

    let (_rig, pool) = Rig::with_pool();
    let mut placed = plan.place(pool.stream()).unwrap();
    for step in 0..28 {
        let (mut views, mut held) = (placed.views(), Vec::new());
        for (id, steps, size, alignment, value) in buffers.iter().filter(|b| b.1.contains(&step)) {
            let mut view = views.take::<u8>(*id).unwrap();
            assert_eq!((view.len() as u64, view.address() % alignment), (*size, 0));
            if step == steps.start {
                view.fill(*value).unwrap();
            }
            held.push((view, *value));
        }
        held.iter().for_each(|(view, value)| assert_all(view, *value));
    }
    assert_eq!(pool.stats().live as u64, plan.peak_bytes());
    drop(placed);
    assert_eq!(pool.stats().live, 0);
    check(&pool);
}

#[test]
fn views_are_refused_exactly_when_they_share_bytes() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut lifetimes = Lifetimes::new();
    let mut buffers = Vec::new();
    for lower in 0..30 {
        let size = rng.u64(..40);
        buffers.push((lifetimes.add(lower..lower + 6, size, 1).unwrap(), size));
    }
    let plan = lifetimes.solve(Duration::from_millis(50)).unwrap();
    let (_rig, pool) = Rig::with_pool();
    let mut placed = plan.place(pool.stream()).unwrap();
    for _ in 0..100 {
        let (mut views, mut taken) = (placed.views(), Vec::new());
        for _ in 0..20 {
            let (id, size) = buffers[rng.usize(..buffers.len())];
            let bytes = plan.offset(id).unwrap()..plan.offset(id).unwrap() + size;
            let shares = bytes.clone().any(|byte| taken.contains(&byte));
            let refusal = views.take::<u8>(id).err().map(|error| error.kind());
            assert_eq!(refusal, shares.then_some(ErrorKind::InvalidRequest), "{id}");
            if !shares {
                taken.extend(bytes);
            }
        }
    }
}

#[test]
fn a_view_of_the_wrong_type_is_refused_and_takes_nothing() {
    let (plan, [first, small, last]) = pipeline();
    let (_rig, pool) = Rig::with_pool();
    let mut placed = plan.place(pool.stream()).unwrap();
    let mut views = placed.views();
    assert!(views.take::<u64>(small).unwrap_err().to_string().contains("`u64` needs 8"));
    assert!(views.take::<[u32; 3]>(small).unwrap_err().to_string().contains("1000 bytes"));
    assert_eq!(views.take::<f32>(small).unwrap().len(), 250);
    assert_eq!(views.take::<f32>(small).unwrap_err().to_string(), "buffer 1 is already taken");
    assert_eq!(views.take::<u32>(first).unwrap().len(), MIB);
    let message = views.take::<u32>(last).unwrap_err().to_string();
    assert!(message.starts_with("buffer 0 and buffer 2 share bytes"), "{message}");

    let empty = Lifetimes::new().solve(Duration::ZERO).unwrap();
    let error = empty.place(pool.stream()).unwrap().views().take::<u8>(first).unwrap_err();
    assert_eq!(error.to_string(), "buffer 0 is not part of this plan");
}

#[test]
fn a_plan_that_cannot_be_placed_costs_nothing() {
    let (_rig, pool) = Rig::with_limit(4 * MIB);
    assert_fails(pipeline().0.place(pool.stream()), ErrorKind::Limit);

    let mut odd = Lifetimes::new();
    odd.add(0..1, 8, 24).unwrap();
    odd.add(0..1, 8, 32).unwrap();
    let error = odd.solve(Duration::MAX).unwrap().place(pool.stream()).unwrap_err();
    assert!(error.to_string().contains("alignment of 24"), "{error}");
    assert_eq!(pool.stats().live, 0);
    check(&pool);
}

#[test]
fn reused_bytes_wait_for_a_copy_on_another_stream() {
    let (plan, [first, small, last]) = pipeline();
    let (rig, pool) = Rig::with_pool();
    let side = pool.create_stream().unwrap();
    let mut placed = plan.place(pool.stream()).unwrap();
    placed.views().take::<u8>(first).unwrap().fill(1).unwrap();

    let blocker = rig.block(&side);
    let mut views = placed.views();
    let (input, mut output) = (views.take::<u8>(first).unwrap(), views.take::<u8>(small).unwrap());
    output.on(&side).unwrap().copy_from(input.slice(..1000).unwrap()).unwrap();
    placed.views().take::<u8>(last).unwrap().fill(2).unwrap();
    drop(blocker);

    let mut views = placed.views();
    assert_all(&views.take(small).unwrap(), 1);
    assert_all(&views.take(last).unwrap(), 2);
}
