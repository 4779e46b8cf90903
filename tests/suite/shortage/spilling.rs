//! What happens before a request fails: callbacks, waiting for room, and what would have fitted.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use vmpool::testing::{HostCard, Probe};
use vmpool::{Arena, DeviceBuffer, DeviceVec, ErrorKind, OutOfMemoryHook, Pool, Result, Stream};

use crate::common::*;

type Cache = Arc<Mutex<Vec<DeviceBuffer<u8>>>>;

/// `count` blocks of `bytes`, and a callback that evicts one at each call.
fn evictable(pool: &Pool, count: usize, bytes: usize) -> (Cache, OutOfMemoryHook) {
    let blocks = (0..count).map(|_| pool.stream().alloc(bytes).unwrap());
    let cache = Arc::new(Mutex::new(blocks.collect::<Vec<_>>()));
    let theirs = Arc::clone(&cache);
    (cache, pool.on_out_of_memory(move |_| theirs.lock().unwrap().pop().is_some()))
}

/// A callback that frees nothing, and how often it has been called.
fn counted(pool: &Pool, answer: fn() -> bool) -> (impl Fn() -> usize + use<>, OutOfMemoryHook) {
    let calls = Arc::new(AtomicUsize::new(0));
    let theirs = Arc::clone(&calls);
    let hook = pool.on_out_of_memory(move |_| {
        theirs.fetch_add(1, Relaxed);
        answer()
    });
    (move || calls.load(Relaxed), hook)
}

#[test]
fn every_kind_of_request_evicts_just_what_it_needs() {
    type Request = fn(&Stream) -> Result<()>;
    let requests: [(Request, usize); 7] = [
        (|stream| stream.alloc::<u8>(KIB).map(drop), 1),
        (|stream| Stamped::new(stream, 5 * MIB, 1).map(|it| it.verify()), 3),
        (|stream| stream.alloc_dedicated::<u8>(5 * MIB).map(drop), 3),
        (|stream| DeviceVec::new(stream).resize(5 * MIB, 1_u8), 3),
        (|stream| Arena::new(stream).alloc::<u8>(5 * MIB).map(drop), 3),
        (|stream| Arena::with_capacity(stream, 5 * MIB).map(drop), 3),
        (|stream| stream.reserve(5 * MIB).map(drop), 3),
    ];
    let rig = Rig::new();
    for (index, (request, evicted)) in requests.into_iter().enumerate() {
        let pool = rig.limited(16 * MIB);
        let (cache, _hook) = evictable(&pool, 8, 2 * MIB);
        request(&pool.create_stream().unwrap()).unwrap();
        assert_eq!(cache.lock().unwrap().len(), 8 - evicted, "request {index}");
        check(&pool);
    }
}

#[test]
fn evicting_goes_on_for_as_long_as_it_frees_something() {
    let (_rig, pool) = Rig::with_limit(4 * MIB);
    let (cache, _hook) = evictable(&pool, 128, 32 * KIB);
    pool.stream().alloc::<u8>(4 * MIB).unwrap();
    assert!(cache.lock().unwrap().is_empty());
}

#[test]
fn a_full_card_calls_the_callback_too() {
    let pool = host_pool(HostCard::new(64 * MIB));
    let (cache, _hook) = evictable(&pool, 3, 16 * MIB);
    pool.stream().alloc::<u8>(24 * MIB).unwrap();
    assert_eq!(cache.lock().unwrap().len(), 2);
}

#[test]
fn nothing_is_evicted_for_spare_room() {
    let (_rig, pool) = Rig::with(|builder| builder.fixed(2 * MIB));
    let (cache, _hook) = evictable(&pool, 1, 600 * KIB);
    let mut vec = DeviceVec::from_slice(pool.stream(), &vec![1_u8; 512 * KIB]).unwrap();
    vec.push(1).unwrap();
    Arena::new(pool.stream()).alloc::<u8>(KIB).unwrap();
    assert_eq!(cache.lock().unwrap().len(), 1);
}

#[test]
fn a_callback_may_spill_and_allocate_even_in_the_arena_that_asked() {
    let (_rig, pool) = Rig::with_limit(8 * MIB);
    let arena = Arc::new(Arena::new(pool.stream()));
    let victim = Mutex::new(Some(pool.stream().alloc_from(&vec![7_u8; 8 * MIB]).unwrap()));
    let (theirs, (spill, spilled)) = (Arc::clone(&arena), mpsc::channel());
    let _hook = pool.on_out_of_memory(move |shortage| {
        let nested = theirs.alloc::<u8>(MIB).unwrap_err().kind();
        let contents = victim.lock().unwrap().take().unwrap().to_vec().unwrap();
        spill.send((shortage.requested, nested, contents)).is_ok()
    });
    arena.alloc::<u8>(3 * MIB).unwrap();
    let calls: Vec<_> = spilled.try_iter().collect();
    assert!(calls == [(3 * MIB, ErrorKind::Limit, vec![7; 8 * MIB])]);
}

#[test]
fn callbacks_that_refuse_panic_or_lie_end_in_the_plain_error() {
    let (_rig, pool) = Rig::with_limit(4 * MIB);
    let _full = pool.stream().alloc::<u8>(4 * MIB).unwrap();
    let fail = || assert_fails(pool.stream().alloc::<u8>(MIB), ErrorKind::Limit);
    let (refusals, _refuser) = counted(&pool, || false);
    let (panics, panicker) = counted(&pool, || panic!("in a callback"));
    fail();
    assert_eq!((refusals(), panics()), (1, 1));
    drop(panicker);
    let (lies, _liar) = counted(&pool, || true);
    let (later, _later) = counted(&pool, || false);
    fail();
    assert_eq!((refusals(), panics(), lies(), later()), (33, 1, 32, 0));
    check(&pool);
}

#[test]
fn a_callback_is_not_called_where_it_must_not_wait_or_cannot_help() {
    let (rig, pool) = Rig::with_limit(8 * MIB);
    let (stream, reservation) = (pool.stream(), pool.stream().reserve(2 * MIB).unwrap());
    let mut vec = DeviceVec::<u8>::with_capacity(stream, 2 * MIB).unwrap();
    let (cache, _hook) = evictable(&pool, 2, 2 * MIB);
    assert!(vec.reserve(9 * MIB).unwrap_err().is_out_of_memory());
    assert!(stream.try_alloc::<u8>(MIB).unwrap_err().is_out_of_memory());
    assert!(stream.alloc::<u8>(9 * MIB).unwrap_err().is_out_of_memory());
    assert!(reservation.stream().alloc::<u8>(3 * MIB).unwrap_err().is_out_of_memory());
    let _scope = pool.graph_memory().scope(stream).unwrap();
    rig.capture(stream, || assert!(stream.alloc::<u8>(MIB).unwrap_err().is_out_of_memory()));
    assert_eq!(cache.lock().unwrap().len(), 2);
}

#[test]
fn a_callback_that_owns_the_pool_does_not_leak_it() {
    let (rig, probe) = (Rig::new(), Probe::new());
    let pool = rig.probed(&probe).build().unwrap();
    let owned = (pool.clone(), pool.stream().alloc::<u8>(MIB).unwrap());
    let hook = pool.on_out_of_memory(move |_| owned.0.stats().live > owned.1.len());
    drop((pool, hook));
    assert_eq!(probe.open_handles(), 0);
}

#[test]
fn threads_evict_side_by_side() {
    let (_rig, pool) = Rig::with_limit(64 * MIB);
    let (_cache, _hook) = evictable(&pool, 32, 2 * MIB);
    let work = |seed| {
        let stream = pool.create_stream().unwrap();
        (0..4).map(|_| Stamped::new(&stream, 2 * MIB, seed).unwrap()).collect::<Vec<_>>()
    };
    let blocks = thread::scope(|scope| {
        [1, 2, 3, 4].map(|seed| scope.spawn(move || work(seed))).map(|it| it.join().unwrap())
    });
    blocks.iter().flatten().for_each(Stamped::verify);
    check(&pool);
}

#[test]
fn a_reservation_waits_until_there_is_room() {
    let (_rig, pool) = Rig::with_limit(8 * MIB);
    let first = pool.stream().reserve(6 * MIB).unwrap();
    let (tries, _hook) = counted(&pool, || false);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| pool.stream().reserve_timeout(4 * MIB, Duration::MAX));
        eventually(|| tries() >= 2 || waiter.is_finished());
        drop(first);
        let second = waiter.join().unwrap().unwrap();
        assert_all(&second.stream().alloc_zeros(4 * MIB).unwrap(), 0);
    });
}

#[test]
fn nothing_is_evicted_for_vectors_that_can_never_fit_together() {
    let (_rig, pool) = Rig::with_limit(32 * MIB);
    let (cache, _hook) = evictable(&pool, 4, 2 * MIB);
    let mut vecs =
        [(); 4].map(|()| DeviceVec::<u8>::with_capacity(pool.stream(), 4 * MIB).unwrap());
    assert!(DeviceVec::reserve_all(&mut vecs, 10 * MIB).unwrap_err().is_out_of_memory());
    assert_eq!(cache.lock().unwrap().len(), 4);
    DeviceVec::reserve_all(&mut vecs, 8 * MIB).unwrap();
    assert_eq!(cache.lock().unwrap().len(), 0);
}

#[test]
fn a_reservation_gives_up_at_its_timeout_or_at_once_if_it_can_never_fit() {
    let (_rig, pool) = Rig::with_limit(8 * MIB);
    let _taken = pool.stream().alloc::<u8>(6 * MIB).unwrap();
    let (start, timeout) = (Instant::now(), Duration::from_millis(20));
    for (bytes, timeout) in [(4 * MIB, timeout), (9 * MIB, Duration::MAX)] {
        assert_fails(pool.stream().reserve_timeout(bytes, timeout), ErrorKind::Limit);
    }
    assert!(start.elapsed() >= timeout);
    assert_eq!(pool.stats().reserved, 0);
}

#[test]
fn a_shortage_says_what_would_have_fitted() {
    let would_fit = |stream: &Stream, mib| {
        let fit = stream.alloc::<u8>(mib * MIB).unwrap_err().shortage().unwrap().would_fit;
        stream.alloc::<u8>(fit).map(|_| fit / MIB).unwrap()
    };
    let rig = Rig::new();
    for (builder, fit) in [(rig.builder().limit(32 * MIB), 24), (rig.builder().fixed(32 * MIB), 14)]
    {
        let pool = builder.build().unwrap();
        let reservation = pool.stream().reserve(4 * MIB).unwrap();
        let [hole, _wall] = [10, 3].map(|mib| pool.stream().alloc::<u8>(mib * MIB).unwrap());
        drop(hole);
        assert_eq!([26, 30, 99].map(|mib| would_fit(pool.stream(), mib)), [fit; 3]);
        assert_eq!(would_fit(reservation.stream(), 5), 4);
    }
}

#[test]
fn what_would_have_fitted_does_fit_whatever_came_before() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    let pool = rig.limited(64 * MIB);
    let (streams, mut blocks) = ([pool.stream(), &pool.create_stream().unwrap()], Vec::new());
    for _ in 0..500 {
        let (stream, most) = (streams[random.usize(..2)], (32 * MIB) >> random.usize(..12));
        let bytes = random.usize(1..most);
        match stream.alloc::<u8>(bytes) {
            Ok(block) => blocks.push(block),
            Err(error) => {
                let fit = error.shortage().unwrap().would_fit;
                assert!(fit < bytes, "{fit} would fit, but: {error}");
                stream.alloc::<u8>(fit).unwrap();
                blocks.retain(|_| random.bool());
            }
        }
    }
}
