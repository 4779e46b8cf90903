//! The exported functions, called as C would call them, on the host backend.

mod copy;
mod sleep;
mod threads;
mod user_data;

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use vmpool_c::vmpool_status::*;
use vmpool_c::*;

const MIB: usize = 1 << 20;

fn options() -> vmpool_options {
    vmpool_options {
        struct_size: size_of::<vmpool_options>(),
        limit_bytes: 64 * MIB,
        host_card_bytes: 1024 * MIB,
        ..Default::default()
    }
}

/// Calls a function that stores a pointer, and checks that a failure stores null.
fn stored<T>(
    call: impl FnOnce(Option<&mut MaybeUninit<*mut T>>) -> vmpool_status,
) -> Result<*mut T, vmpool_status> {
    let mut slot = MaybeUninit::new(std::ptr::without_provenance_mut(1));
    let status = call(Some(&mut slot));
    // SAFETY: the slot started out initialised.
    let pointer = unsafe { slot.assume_init() };
    assert!(status == VMPOOL_OK || pointer.is_null());
    if status == VMPOOL_OK { Ok(pointer) } else { Err(status) }
}

fn create(options: vmpool_options) -> Result<Box<vmpool_pool>, vmpool_status> {
    // SAFETY: the tests' trace paths are C strings, and a handle is a box.
    unsafe { stored(|pool| vmpool_create(&options, pool)).map(|pool| Box::from_raw(pool)) }
}

fn alloc(pool: &vmpool_pool, size: usize) -> Result<*mut c_void, vmpool_status> {
    // SAFETY: the null stream is always valid.
    stored(|block| unsafe { vmpool_alloc(Some(pool), size, null_mut(), block) })
}

fn stats(pool: &vmpool_pool) -> vmpool_stats {
    let mut stats = vmpool_stats { struct_size: size_of::<vmpool_stats>(), ..Default::default() };
    // SAFETY: `stats` is as large as it says.
    assert_eq!(unsafe { vmpool_get_stats(Some(pool), &mut stats) }, VMPOOL_OK);
    stats
}

fn last_error() -> String {
    // SAFETY: the text lasts until this thread's next failure.
    unsafe { CStr::from_ptr(vmpool_last_error()) }.to_str().unwrap().to_owned()
}

#[test]
fn a_pointer_that_starts_no_block_is_refused_and_changes_nothing() {
    let pool = create(options()).unwrap();
    let (live, freed) = (alloc(&pool, 1000).unwrap(), alloc(&pool, 1000).unwrap());
    assert_eq!(vmpool_free(freed), VMPOOL_OK);
    for wrong in [freed, live.wrapping_byte_add(256), std::ptr::without_provenance_mut(64)] {
        assert_eq!(vmpool_free(wrong), VMPOOL_UNKNOWN_POINTER);
        assert!(last_error().contains(&format!("{wrong:p}")));
        // SAFETY: the null stream is always valid.
        assert_eq!(unsafe { vmpool_record_use(wrong, null_mut()) }, VMPOOL_UNKNOWN_POINTER);
    }
    assert_eq!((stats(&pool).live_bytes, stats(&pool).live_blocks), (1000, 1));
    assert_eq!(thread::spawn(last_error).join().unwrap(), "", "errors are for each thread");
}

#[test]
fn null_and_zero_are_harmless() {
    let pool = create(options()).unwrap();
    assert_eq!(alloc(&pool, 0), Ok(null_mut()));
    assert_eq!(vmpool_free(null_mut()), VMPOOL_OK);
    assert_eq!(vmpool_trim(None), VMPOOL_INVALID_ARGUMENT);
    assert_eq!(last_error(), "pool is NULL");
    // SAFETY: the null stream is always valid, and null is allowed for the others.
    unsafe {
        assert_eq!(vmpool_alloc(Some(&pool), 1, null_mut(), None), VMPOOL_INVALID_ARGUMENT);
        assert_eq!(vmpool_get_stats(Some(&pool), null_mut()), VMPOOL_INVALID_ARGUMENT);
    }
    vmpool_destroy(None);
    assert_eq!(stats(&pool).live_blocks, 0);
}

#[test]
fn what_the_limit_lacks_overflows_within_its_bound() {
    let pool = create(vmpool_options { overflow_bytes: 40 * MIB, ..options() }).unwrap();
    let blocks = [100 * MIB, 100].map(|size| alloc(&pool, size).unwrap());
    let full = stats(&pool);
    assert_eq!((full.held_bytes, full.overflow_bytes), (64 * MIB, 38 * MIB));
    assert_eq!(alloc(&pool, 4 * MIB), Err(VMPOOL_OUT_OF_MEMORY));
    assert!(last_error().contains("has 2.00 MiB left of 40.00 MiB"), "{}", last_error());
    assert_eq!(blocks.map(|block| vmpool_free(block)), [VMPOOL_OK; 2]);
    assert_eq!((stats(&pool).overflow_bytes, stats(&pool).peak_overflow_bytes), (0, 38 * MIB));
    assert_eq!(vmpool_reset_peaks(Some(&pool)), VMPOOL_OK);
    assert_eq!(stats(&pool).peak_overflow_bytes, 0);
}

#[test]
fn a_block_that_needs_no_wait_can_be_tried_for() {
    let pool = create(options()).unwrap();
    let try_alloc = |size| {
        // SAFETY: the null stream is always valid.
        stored(|block| unsafe { vmpool_try_alloc(Some(&pool), size, null_mut(), block) })
    };
    let block = try_alloc(40 * MIB).unwrap();
    assert_eq!(try_alloc(40 * MIB), Err(VMPOOL_OUT_OF_MEMORY));
    assert_eq!((try_alloc(0), stats(&pool).live_bytes), (Ok(null_mut()), 40 * MIB));
    assert_eq!(vmpool_free(block), VMPOOL_OK);
    assert_eq!(try_alloc(40 * MIB).map(|block| vmpool_free(block)), Ok(VMPOOL_OK));
}

#[test]
fn null_options_are_the_defaults() {
    // SAFETY: null is allowed, and a pool that was stored is ours.
    let made = unsafe { stored(|pool| vmpool_create(null(), pool)).map(|it| Box::from_raw(it)) };
    let zeros = vmpool_options { struct_size: size_of::<vmpool_options>(), ..Default::default() };
    let limit = |pool: Box<vmpool_pool>| stats(&pool).limit_bytes;
    assert_eq!(made.map(limit), create(zeros).map(limit));
}

#[test]
fn a_structure_of_impossible_size_is_refused() {
    for struct_size in [0, 48, 57, 1 << 20] {
        let refusal = create(vmpool_options { struct_size, ..options() }).err();
        assert_eq!(refusal, Some(VMPOOL_INVALID_ARGUMENT));
    }
    let (pool, mut stats) = (create(options()).unwrap(), vmpool_stats::default());
    // SAFETY: `stats` is no smaller than it says.
    assert_eq!(unsafe { vmpool_get_stats(Some(&pool), &mut stats) }, VMPOOL_INVALID_ARGUMENT);
}

#[test]
fn a_lazy_pool_opens_nothing_before_it_must() {
    let bad = || vmpool_options { trace_path: c"/dev/null/trace".as_ptr(), ..options() };
    assert_eq!(create(bad()).err(), Some(VMPOOL_FAILED));
    let pool = create(vmpool_options { lazy: true, ..bad() }).unwrap();
    assert_eq!((vmpool_trim(Some(&pool)), stats(&pool).held_bytes), (VMPOOL_OK, 0));
    assert_eq!(alloc(&pool, 1), Err(VMPOOL_FAILED));
    assert!(last_error().contains("/dev/null/trace"));
}

#[test]
fn blocks_outlive_their_pools_handle() {
    let pool = create(options()).unwrap();
    let block = alloc(&pool, 3 * MIB).unwrap();
    vmpool_destroy(Some(pool));
    // SAFETY: the host backend's memory is the host's, and the block is live.
    unsafe { block.write_bytes(7, 3 * MIB) };
    assert_eq!(vmpool_free(block), VMPOOL_OK);
}

/// `total` bytes come and go, blocks of `sizes` take their place, one in `one_in` of those stays,
/// and then `ask` bytes must fit under `limit`. All are in MiB but `sizes`.
fn fits_among_survivors(
    compact: bool,
    [limit, total, ask]: [usize; 3],
    sizes: impl Iterator<Item = usize>,
    one_in: usize,
) {
    let (limit_bytes, host_card_bytes) = (limit * MIB, 2 * limit * MIB);
    let pool = create(vmpool_options { limit_bytes, host_card_bytes, compact, ..options() });
    let pool = pool.unwrap();
    let take = |size| alloc(&pool, size).unwrap_or_else(|_| panic!("{}", last_error()));
    assert_eq!(vmpool_free(take(total * MIB)), VMPOOL_OK);
    let sizes = sizes.scan(total * MIB, |left, size| {
        *left = left.checked_sub(size)?;
        Some(size)
    });
    let (kept, gone): (Vec<_>, Vec<_>) =
        sizes.map(take).enumerate().partition(|(index, _)| index % one_in == 0);
    gone.into_iter().for_each(|(_, block)| assert_eq!(vmpool_free(block), VMPOOL_OK));
    // SAFETY: the host backend's memory is the host's, and the blocks are live and aligned.
    kept.iter().for_each(|&(index, block)| unsafe { block.cast::<usize>().write(index) });

    assert_eq!(vmpool_free(take(ask * MIB)), VMPOOL_OK);
    assert!(stats(&pool).peak_held_bytes <= limit_bytes);
    for (index, block) in kept {
        // SAFETY: as above.
        assert_eq!(unsafe { block.cast::<usize>().read() }, index);
        assert_eq!(vmpool_free(block), VMPOOL_OK);
    }
}

#[test]
fn a_large_block_fits_beside_a_comb() {
    for compact in [false, true] {
        fits_among_survivors(compact, [16 << 10, 9 << 10, 9 << 10], std::iter::repeat(24 * MIB), 2);
    }
}

#[test]
fn a_large_block_fits_beside_scattered_survivors() {
    for compact in [false, true] {
        let sizes = (0..).map(|index| 3 * MIB + index * 1_296_121 % (2 * MIB));
        fits_among_survivors(compact, [8 << 10, 4000, 5000], sizes, 8);
    }
}

#[test]
fn graph_memory_is_reused_by_its_owner_alone() {
    let pool = create(options()).unwrap();
    let memory = stored(|memory| vmpool_graph_memory_create(Some(&pool), memory)).unwrap();
    // SAFETY: a handle is a box.
    let memory = unsafe { Box::from_raw(memory) };
    // SAFETY: the null stream is always valid, and a handle is a box.
    let open = || unsafe {
        stored(|scope| vmpool_capture_scope_open(Some(&memory), null_mut(), scope))
            .map(|scope| Box::from_raw(scope))
    };
    for _ in 0..3 {
        let scope = open().unwrap();
        assert_eq!(open().err(), Some(VMPOOL_CAPTURING));
        assert_eq!(vmpool_free(alloc(&pool, 40 * MIB).unwrap()), VMPOOL_OK);
        vmpool_capture_scope_close(Some(scope));
    }
    assert_eq!(alloc(&pool, 40 * MIB), Err(VMPOOL_OUT_OF_MEMORY));
    vmpool_graph_memory_destroy(Some(memory));
    assert_eq!(alloc(&pool, 40 * MIB).map(|block| vmpool_free(block)), Ok(VMPOOL_OK));
}

#[test]
fn a_child_forked_among_busy_threads_does_not_hang() {
    let (pool, done) = (create(options()).unwrap(), AtomicBool::new(false));
    let inherited = alloc(&pool, 1000).unwrap();
    let child = || {
        let refused = alloc(&pool, 1) == Err(VMPOOL_FORKED);
        i32::from(!(refused && vmpool_free(inherited) == VMPOOL_OK))
    };
    let failure = thread::scope(|scope| {
        for size in [300, 3 * MIB] {
            let (pool, done) = (&pool, &done);
            scope.spawn(move || {
                while !done.load(Relaxed) {
                    assert_eq!(vmpool_free(alloc(pool, size).unwrap()), VMPOOL_OK);
                }
            });
        }
        let failure = (0..50).map(|_| forked(child)).find(|&status| status != 0);
        done.store(true, Relaxed);
        failure
    });
    assert_eq!((failure, stats(&pool).live_bytes), (None, 1000));
}

/// The wait status of a child that runs `body`, and is killed if it hangs.
fn forked(body: impl FnOnce() -> i32) -> i32 {
    let mut status = -1;
    // SAFETY: the child needs only malloc, which survives a fork, and never returns.
    unsafe {
        match libc::fork() {
            0 => {
                libc::alarm(10);
                libc::_exit(catch_unwind(AssertUnwindSafe(body)).unwrap_or(2))
            }
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    status
}

#[test]
fn a_limit_can_be_lowered_and_restored_but_not_passed() {
    let pool = create(options()).unwrap();
    let live = alloc(&pool, 8 * MIB).unwrap();
    assert_eq!(vmpool_free(alloc(&pool, 40 * MIB).unwrap()), VMPOOL_OK);
    for (asked, limit) in [(4 * MIB, 4), (32 * MIB, 32), (usize::MAX, 64), (0, 64)] {
        assert_eq!(vmpool_set_limit(Some(&pool), asked), VMPOOL_OK);
        assert_eq!(stats(&pool).limit_bytes, limit * MIB);
        assert!(stats(&pool).held_bytes <= limit.max(8) * MIB);
        let room = limit.saturating_sub(8) * MIB;
        assert_eq!(alloc(&pool, room + 1), Err(VMPOOL_OUT_OF_MEMORY));
        assert_eq!(vmpool_free(alloc(&pool, room).unwrap()), VMPOOL_OK);
    }
    assert!(stats(&pool).created_bytes >= 104 * MIB as u64);
    assert_eq!(vmpool_free(live), VMPOOL_OK);
}

#[test]
fn what_is_freed_to_a_graph_memory_goes_to_nobody_else() {
    let pool = create(options()).unwrap();
    let memory = Box::new(vmpool_graph_memory::new(&pool).unwrap());
    let private = |size| {
        // SAFETY: the null stream is always valid.
        stored(|it| unsafe { vmpool_graph_memory_alloc(Some(&memory), size, null_mut(), it) })
    };
    let block = private(40 * MIB).unwrap();
    assert_eq!((vmpool_free(block), private(0)), (VMPOOL_OK, Ok(null_mut())));
    assert_eq!(alloc(&pool, 40 * MIB), Err(VMPOOL_OUT_OF_MEMORY));
    assert_eq!((private(40 * MIB), vmpool_free(block)), (Ok(block), VMPOOL_OK));
    vmpool_graph_memory_destroy(Some(memory));
    assert_eq!(vmpool_free(alloc(&pool, 40 * MIB).unwrap()), VMPOOL_OK);
}
