//! What a hook is, and how one is handed out in place of what `cuGetProcAddress` found.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use vmpool_sys::CUresult;

use crate::driver::Outcome;
use crate::driver::loader::driver_function;

/// The flags of `cuGetProcAddress` that say what the null stream is.
const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;

pub struct Hook {
    /// As the driver exports it, such as `cuMemAlloc_v2`.
    pub symbol: &'static CStr,
    /// The CUDA version that gave the function this signature.
    pub since: c_int,
    pub function: *mut c_void,
    /// Whether this library's own pools must call it too.
    pub is_for_pools: bool,
}

// SAFETY: the pointer is to code.
unsafe impl Sync for Hook {}

impl Hook {
    /// Whether it stands for `found`, which the driver gave for `name`, such as `cuMemAlloc`.
    ///
    /// A name has a function for each signature and each kind of null stream. The driver is asked
    /// which is this hook's, so that a signature of the future is left alone.
    fn replaces(&self, name: &CStr, found: *mut c_void) -> bool {
        let symbol = self.symbol.to_bytes();
        if symbol.split(|&byte| byte == b'_').next() != Some(name.to_bytes()) {
            return false;
        }
        let is_per_thread = symbol.ends_with(b"_ptsz") || symbol.ends_with(b"_ptds");
        let flags = if is_per_thread { PER_THREAD_STREAM } else { LEGACY_STREAM };
        let (mut original, mut status) = (null_mut(), 0);
        // SAFETY: that is its signature. The name is a C string, and the results go to locals.
        let result = unsafe {
            driver_function!(
                cuGetProcAddress_v2(*const c_char, *mut *mut c_void, c_int, u64, *mut c_int)
            )
            .map(|ask| ask(name.as_ptr(), &mut original, self.since, flags, &mut status))
        };
        result == Some(CUresult::SUCCESS) && original == found
    }
}

/// `cuGetProcAddress`, in either version.
///
/// # Safety
/// The pointers are the ones that `driver` passes.
pub unsafe fn get_proc_address(
    mut hooks: impl Iterator<Item = &'static Hook>,
    name: *const c_char,
    function: *mut *mut c_void,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    driver()?;
    // SAFETY: the driver has just read the one and written the other.
    let (name, function) = unsafe { (CStr::from_ptr(name), &mut *function) };
    if !function.is_null()
        && let Some(hook) = hooks.find(|hook| hook.replaces(name, *function))
    {
        *function = hook.function;
    }
    Ok(())
}

/// Exports a function for each `symbol version (parameters) => |driver| body;`, and lists them all
/// in `HOOKS`. A body may pass its pointers to unsafe functions that ask what the driver does. The
/// default body is `retry(driver)`.
///
/// `always |driver| wrapper` before the body puts that around the driver's function, also for the calls
/// that any pool makes from inside another hook. It runs in any process, and must not panic.
macro_rules! hooks {
    (@has) => { false };
    (@has $part:ident) => { true };
    (@body $call:ident) => { $crate::hooks::shortage::retry($call) };
    (@body $call:ident |$driver:ident| $body:expr) => {{ let $driver = $call; $body }};
    ($($name:ident $since:literal ($($argument:ident: $type:ty),*)
        $(always |$bare:ident| $wrapper:expr)? $(=> |$driver:ident| $body:expr)?;)*) => {
        pub static HOOKS: &[Hook] = &[$(
            Hook {
                symbol: $crate::driver::loader::symbol!($name),
                since: $since,
                function: $name as _,
                is_for_pools: $crate::intercept::hook::hooks!(@has $($bare)?),
            }
        ),*];

        $(
            #[unsafe(no_mangle)]
            #[allow(non_snake_case, unused_unsafe)]
            unsafe extern "C" fn $name($($argument: $type),*) -> CUresult {
                // SAFETY: the hook has the function's signature, and the program answers for the
                // arguments as it would to the driver.
                let find = || unsafe { $crate::driver::loader::driver_function!($name($($type),*)) };
                // SAFETY: as above.
                let driver = || unsafe { find().ok_or(CUresult::NOT_SUPPORTED)?($($argument),*).ok() };
                // SAFETY: as above.
                $(let driver = || { let $bare = driver; unsafe { $wrapper } };)?
                let body = || {
                    // The first search takes the loader's lock, which must come before ours.
                    find();
                    // SAFETY: as above.
                    unsafe { $crate::intercept::hook::hooks!(@body driver $(|$driver| $body)?) }
                };
                let outcome = $crate::entry::enter(body).unwrap_or_else(driver);
                outcome.err().unwrap_or(CUresult::SUCCESS)
            }
        )*
    };
}

/// As [`hooks`], for functions with a second form whose null stream is the thread's own, as a program
/// built with `--default-stream per-thread` calls them. A body is also given that null stream.
macro_rules! stream_hooks {
    ($($name:ident $since:literal, $own:ident $own_since:literal $parameters:tt
        => |$driver:ident, $null:pat_param| $body:expr;)*) => {
        $crate::intercept::hook::hooks! {$(
            $name $since $parameters => |$driver| { let $null = Stream::LEGACY; $body };
            $own $own_since $parameters => |$driver| { let $null = Stream::PER_THREAD; $body };
        )*}
    };
}

pub(crate) use {hooks, stream_hooks};
