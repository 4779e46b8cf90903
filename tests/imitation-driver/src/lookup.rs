//! `cuGetProcAddress`, by which the CUDA runtime finds every function.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

use vmpool_sys::CUresult;

use crate::driver::Out;

const PER_THREAD_STREAM: u64 = 2;

/// What the exported name ends in for a program of this CUDA version, if there is such a function.
fn suffix(name: &str, version: c_int) -> &'static str {
    match (name, version) {
        ("cuCtxCreate", 12050..) => "_v4",
        ("cuGetProcAddress", ..12000) | (_, ..3020) => "",
        _ => "_v2",
    }
}

fn exported(name: String) -> Option<*mut c_void> {
    let name = CString::new(name).ok()?;
    // SAFETY: both names are C strings, and the first is this library's.
    let found = unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() { null_mut() } else { libc::dlsym(library, name.as_ptr()) }
    };
    (!found.is_null()).then_some(found)
}

/// # Safety
/// `name` is a C string.
unsafe fn find(name: *const c_char, version: c_int, flags: u64) -> Option<*mut c_void> {
    // SAFETY: passed on to the caller.
    let name = unsafe { CStr::from_ptr(name) }.to_str().ok()?;
    let streams = if flags == PER_THREAD_STREAM { &["_ptsz", ""][..] } else { &[""] };
    let with =
        |suffix| streams.iter().find_map(|stream| exported(format!("{name}{suffix}{stream}")));
    with(suffix(name, version)).or_else(|| with(""))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    to: Out<*mut c_void>,
    version: c_int,
    flags: u64,
) -> CUresult {
    // SAFETY: the caller passes a C string.
    let found = unsafe { find(name, version, flags) };
    to.set(found.unwrap_or_default()).map_or(CUresult::INVALID_VALUE, |()| CUresult::SUCCESS)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    to: Out<*mut c_void>,
    version: c_int,
    flags: u64,
    is_missing: Out<c_uint>,
) -> CUresult {
    // SAFETY: the caller passes a C string.
    let found = unsafe { find(name, version, flags) };
    is_missing.set_if_wanted(found.is_none().into());
    to.set(found.unwrap_or_default()).map_or(CUresult::INVALID_VALUE, |()| CUresult::SUCCESS)
}
