//! The allocations that stay the driver's, because a tool or a library needs them to.

use std::env;
use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use crate::entry::settings;
use crate::report::{say, say_once};
use crate::state::libraries;

/// Whether allocations of every kind do.
pub fn all() -> bool {
    is_under_sanitizer() || settings().no_pool || has_old_ucx()
}

/// Whether the plain allocation that this thread is making does. NCCL and UCX hand their own
/// buffers to other cards and to network cards, in ways that are untested on the pool's memory.
pub fn plain() -> bool {
    all() || is_nccl_using_malloc() || libraries::is_called_by_communicator()
}

/// It sees no overrun, and no use after a free, inside mapped memory.
fn is_under_sanitizer() -> bool {
    static IS_UNDER: LazyLock<bool> = LazyLock::new(|| {
        let mut names = env::vars_os().map(|(name, _)| name);
        let is_under = names.any(|name| name.as_bytes().starts_with(b"NV_SANITIZER_INJECTION_"));
        if is_under {
            say(
                "under compute-sanitizer, allocations are left to the driver so that it can check them",
            );
        }
        is_under
    });
    *IS_UNDER
}

/// It takes any address that it has not seen the driver allocate for host memory.
fn has_old_ucx() -> bool {
    let has_it = libraries::has_old_ucx();
    if has_it {
        say_once!("a UCX older than 1.18 is loaded, so new allocations are left to the driver");
    }
    has_it
}

/// NCCL may be linked into another library, where no caller shows it. Some programs set the variable
/// after they have started.
fn is_nccl_using_malloc() -> bool {
    // SAFETY: the result is null or a C string. `env::var` would put all threads behind one lock.
    unsafe {
        let value = libc::getenv(c"NCCL_CUMEM_ENABLE".as_ptr());
        !value.is_null() && CStr::from_ptr(value) == c"0"
    }
}
