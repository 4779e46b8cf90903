//! Sleep and wake.

use std::ffi::CStr;

use super::*;

fn is_asleep(pool: &vmpool_pool) -> bool {
    let mut asleep = MaybeUninit::new(true);
    assert_eq!(vmpool_is_asleep(Some(pool), Some(&mut asleep)), VMPOOL_OK);
    // SAFETY: it started out initialised.
    unsafe { asleep.assume_init() }
}

fn sleep(pool: Option<&vmpool_pool>, keep_contents: bool) -> vmpool_status {
    // SAFETY: no test touches the memory of a pool that sleeps.
    unsafe { vmpool_sleep(pool, keep_contents) }
}

#[test]
fn a_pool_that_sleeps_holds_nothing_and_wakes_as_it_was() {
    for keep_contents in [true, false] {
        let pool = create(options()).unwrap();
        let [kept, small, large] = [3 * MIB, 100, MIB].map(|size| alloc(&pool, size).unwrap());
        // SAFETY: the host card's memory is the CPU's, and no work is queued on it.
        unsafe { kept.cast::<u32>().write(7) };
        assert_eq!([(); 2].map(|()| sleep(Some(&pool), keep_contents)), [VMPOOL_OK; 2]);
        assert_eq!((is_asleep(&pool), stats(&pool).held_bytes), (true, 0));
        assert_eq!([small, large].map(|block| vmpool_free(block)), [VMPOOL_OK; 2]);
        assert_eq!([100, MIB].map(|size| alloc(&pool, size)), [Err(VMPOOL_ASLEEP); 2]);

        assert_eq!(vmpool_set_limit(Some(&pool), 2 * MIB), VMPOOL_OK);
        assert_eq!((vmpool_wake(Some(&pool)), is_asleep(&pool)), (VMPOOL_OUT_OF_MEMORY, true));
        assert_eq!(vmpool_set_limit(Some(&pool), 0), VMPOOL_OK);
        assert_eq!((vmpool_wake(Some(&pool)), is_asleep(&pool)), (VMPOOL_OK, false));
        // SAFETY: as above.
        assert_eq!(unsafe { kept.cast::<u32>().read() } == 7, keep_contents);
        assert_eq!([kept, alloc(&pool, 100).unwrap()].map(|it| vmpool_free(it)), [VMPOOL_OK; 2]);
    }
}

#[test]
fn a_lazy_pool_can_sleep_and_null_is_refused() {
    let pool = create(vmpool_options { lazy: true, ..options() }).unwrap();
    assert_eq!((vmpool_wake(Some(&pool)), is_asleep(&pool)), (VMPOOL_OK, false));
    assert_eq!((sleep(Some(&pool), true), alloc(&pool, 1)), (VMPOOL_OK, Err(VMPOOL_ASLEEP)));
    let refusals = [sleep(None, true), vmpool_wake(None), vmpool_is_asleep(Some(&pool), None)];
    assert_eq!(refusals, [VMPOOL_INVALID_ARGUMENT; 3]);
}

fn under<T>(tag: &CStr, step: impl FnOnce() -> T) -> T {
    // SAFETY: each is null or a C string.
    let set = |tag| assert_eq!(unsafe { vmpool_set_tag(tag) }, VMPOOL_OK);
    let before = vmpool_get_tag();
    set(tag.as_ptr());
    let outcome = step();
    set(before);
    outcome
}

fn tag_stats(pool: &vmpool_pool, tag: &CStr) -> [usize; 4] {
    let mut it =
        vmpool_tag_stats { struct_size: size_of::<vmpool_tag_stats>(), ..Default::default() };
    // SAFETY: the name is a C string, and the structure is whole.
    assert_eq!(unsafe { vmpool_get_tag_stats(Some(pool), tag.as_ptr(), &mut it) }, VMPOOL_OK);
    [it.is_asleep, it.live_bytes, it.asleep_bytes, it.backup_bytes]
}

#[test]
fn a_tag_is_the_threads_own_and_sleeps_by_itself() {
    let (pool, tag) = (create(options()).unwrap(), c"weights");
    let (weights, plain) = under(tag, || {
        let elsewhere = || alloc(&pool, MIB).unwrap().addr();
        (alloc(&pool, 3 * MIB).unwrap(), std::thread::scope(|it| it.spawn(elsewhere).join()))
    });
    // SAFETY: the host card's memory is the CPU's, and nothing touches it in its sleep.
    unsafe {
        weights.cast::<u32>().write(7);
        assert_eq!(vmpool_sleep_tag(Some(&pool), tag.as_ptr(), true, true), VMPOOL_OK);
        assert_eq!(tag_stats(&pool, tag), [1, 3 * MIB, 4 * MIB, 4 * MIB]);
        assert_eq!((stats(&pool).held_bytes, stats(&pool).asleep_bytes), (2 * MIB, 4 * MIB));
        assert_eq!((under(tag, || alloc(&pool, 1)), is_asleep(&pool)), (Err(VMPOOL_ASLEEP), false));
        assert!(
            pool.report().ok().unwrap().contains("tag \"weights\": 3.00 MiB live, 4.00 MiB asleep")
        );
        assert_eq!(vmpool_wake_tag(Some(&pool), tag.as_ptr()), VMPOOL_OK);
        assert_eq!(weights.cast::<u32>().read(), 7);
    }
    assert_eq!(tag_stats(&pool, tag), [0, 3 * MIB, 0, 4 * MIB]);
    assert_eq!([weights, plain.unwrap() as _].map(|it| vmpool_free(it)), [VMPOOL_OK; 2]);
}

#[test]
fn bad_and_unknown_tags_are_refused() {
    let pool = create(options()).unwrap();
    // SAFETY: each name is a C string, and no call is carried out.
    let refusals = unsafe {
        [
            vmpool_set_tag(c"".as_ptr()),
            vmpool_set_tag(c"\xff".as_ptr()),
            vmpool_sleep_tag(Some(&pool), c"wieghts".as_ptr(), true, false),
            vmpool_sleep_tag(Some(&pool), std::ptr::null(), false, true),
            vmpool_wake_tag(Some(&pool), c"wieghts".as_ptr()),
            vmpool_get_tag_stats(Some(&pool), std::ptr::null(), std::ptr::null_mut()),
        ]
    };
    assert_eq!((refusals, vmpool_get_tag()), ([VMPOOL_INVALID_ARGUMENT; 6], std::ptr::null()));
}
