//! `dlsym`, which gives a hook to a program that has opened the driver itself.
//!
//! What `RTLD_NEXT` and `RTLD_DEFAULT` find depends on who asks, so the exported function jumps to
//! the one that answers.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{NonNull, null_mut};

use super::exports;
use super::hook::Hook;
use super::jump::export_jump;
use crate::driver::loader::{self, Dlsym, real_dlsym};
use crate::entry::is_inside;
use crate::state::libraries;

export_jump!(dlsym, route);

/// Picks the function that answers.
///
/// # Safety
/// `name` is a C string.
unsafe extern "C" fn route(library: *mut c_void, name: *const c_char) -> Dlsym {
    libraries::note_lookup();
    // SAFETY: passed on to the caller.
    let Some(hook) = unsafe { hook_named(name) }.filter(|it| it.is_for_pools || !is_inside())
    else {
        return real_dlsym();
    };
    // A search of all libraries meets the exported hook by itself. That is wrong only if there is
    // no function for the hook to stand for.
    let exists = || loader::in_loaded_driver(hook.symbol).or_else(|| loader::next(hook.symbol));
    let depends_on_caller = [libc::RTLD_DEFAULT, libc::RTLD_NEXT].contains(&library);
    if depends_on_caller && exists().is_some() { real_dlsym() } else { find_and_replace }
}

/// The program's own lookup comes last, so that `dlerror` tells of that one.
///
/// # Safety
/// As for `dlsym`.
unsafe extern "C" fn find_and_replace(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: passed on to the caller.
    unsafe {
        let Some(hook) = hook_named(name) else { return real_dlsym()(library, name) };
        let original = loader::in_loaded_driver(hook.symbol);
        let found = real_dlsym()(library, name);
        match original {
            Some(original) if found == original.as_ptr() => hook.function,
            None if found == hook.function => {
                loader::next(hook.symbol).map_or(null_mut(), NonNull::as_ptr)
            }
            _ => found,
        }
    }
}

/// # Safety
/// `name` is a C string.
unsafe fn hook_named(name: *const c_char) -> Option<&'static Hook> {
    // SAFETY: passed on to the caller.
    let name = unsafe { CStr::from_ptr(name) };
    name.to_bytes().starts_with(b"cu").then(|| exports::all().find(|hook| hook.symbol == name))?
}
