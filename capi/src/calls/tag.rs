//! Names for parts of a pool's memory, each of which can sleep by itself.

use std::ffi::{CStr, c_char};
use std::ptr::{self, NonNull};

use super::pool::vmpool_pool;
use crate::status::{required, run, vmpool_status};
use crate::tag::{Name, current_tag, set_tag};
use crate::versioned::Versioned;

/// Where one tag's memory is.
#[repr(C)]
#[derive(Debug, Default)]
pub struct vmpool_tag_stats {
    /// `sizeof(vmpool_tag_stats)`, set by the caller.
    pub struct_size: usize,
    /// 1 if the tag must be woken before it is used, and otherwise 0.
    pub is_asleep: usize,
    /// Asked for under it and not yet freed, asleep or not.
    pub live_bytes: usize,
    /// What waking it would take from the card.
    pub asleep_bytes: usize,
    /// The host memory that keeps its contents, or is kept for its next sleep.
    pub backup_bytes: usize,
}

// SAFETY: it starts with its size, and all of its fields are numbers.
unsafe impl Versioned for vmpool_tag_stats {
    const FIRST_SIZE: usize = 5 * size_of::<usize>();
}

/// # Safety
/// `name` must be null or a C string that outlives the result.
unsafe fn optional<'a>(name: *const c_char) -> Option<&'a CStr> {
    // SAFETY: passed on to the caller.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })
}

/// Gives a tag to the blocks and vectors that this thread makes from now on, in any pool or graph
/// memory. NULL stands for no tag. A name has from 1 to 64 bytes of UTF-8, and no control character.
///
/// # Safety
/// `tag` must be NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_set_tag(tag: *const c_char) -> vmpool_status {
    // SAFETY: passed on to the caller.
    run(|| set_tag(unsafe { optional(tag) }))
}

/// This thread's tag, or NULL. The string is never freed, and is the same for equal names.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_get_tag() -> *const c_char {
    current_tag().map_or(ptr::null(), |name| name.c_text.as_ptr())
}

/// As `vmpool_sleep`, for the memory of one tag, or with NULL for the whole pool. The rest of the pool
/// is trimmed, and goes on working. It fails for a name that no thread has set.
///
/// With `keep_backup`, the host memory that keeps the contents stays after waking, which makes the
/// next sleep faster. A later sleep without it gives that memory back.
///
/// # Safety
/// `tag` must be NULL or a C string. The terms of `vmpool_sleep` apply to the memory that sleeps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_sleep_tag(
    pool: Option<&vmpool_pool>,
    tag: *const c_char,
    keep_contents: bool,
    keep_backup: bool,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    run(|| unsafe { required("pool", pool)?.sleep(optional(tag), keep_contents, keep_backup) })
}

/// As `vmpool_wake`, for the memory of one tag, or with NULL for all. If the whole pool is asleep, the
/// memory with no tag wakes too.
///
/// # Safety
/// `tag` must be NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_wake_tag(
    pool: Option<&vmpool_pool>,
    tag: *const c_char,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    run(|| required("pool", pool)?.wake(unsafe { optional(tag) }))
}

/// Fills in `*stats`, whose `struct_size` must be set.
///
/// # Safety
/// `tag` must be NULL or a C string, and `stats` must be NULL or point to `struct_size` writable bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_get_tag_stats(
    pool: Option<&vmpool_pool>,
    tag: *const c_char,
    stats: *mut vmpool_tag_stats,
) -> vmpool_status {
    run(|| {
        // SAFETY: passed on to the caller.
        let name = Name::known(required("tag", unsafe { optional(tag) })?)?;
        let pool = required("pool", pool)?;
        let mut tags = pool.opened().into_iter().flat_map(|pool| pool.tags());
        let found = tags.find(|it| it.name == name.text).unwrap_or_default();
        let figures = vmpool_tag_stats {
            struct_size: size_of::<vmpool_tag_stats>(),
            is_asleep: pool.is_asleep(Some(name.c_text))?.into(),
            live_bytes: found.live,
            asleep_bytes: found.asleep,
            backup_bytes: found.backup,
        };
        // SAFETY: passed on to the caller.
        unsafe { figures.write(required("stats", NonNull::new(stats))?) }
    })
}
