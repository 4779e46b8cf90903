//! Which of NCCL and UCX the program has loaded, and whether a call comes from them.

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ops::Range;
use std::ptr::null_mut;
use std::slice;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::sync::ShardedLock;
use vmpool_lock::sync::Unpoisoned;

use crate::driver::loader::real_dlsym;
use crate::entry::watch_forks;

/// How the names of their files start. Wheels add a hash to each.
const COMMUNICATORS: [&[u8]; 2] = [b"libnccl", b"libuct_cuda"];
const UCX: &[u8] = b"libucp";

/// Enough to get from here, through the CUDA runtime, to whoever has called that.
const FRAMES: usize = 32;

/// A program that opens a library goes on to look a function up. Asking the loader at each
/// allocation would put all threads behind its lock.
static LOOKUPS: AtomicU64 = AtomicU64::new(1);

#[derive(Default)]
struct Loaded {
    /// The count of lookups before this was found.
    lookups: u64,
    /// The addresses of the communicators' code.
    code: Vec<Range<usize>>,
    has_old_ucx: bool,
}

/// For `dlsym`. It neither allocates nor locks.
pub fn note_lookup() {
    LOOKUPS.fetch_add(1, Relaxed);
}

/// Whether a UCX before 1.18 is loaded.
pub fn has_old_ucx() -> bool {
    with_loaded(|loaded| loaded.has_old_ucx)
}

/// Whether NCCL or UCX is among this thread's callers.
pub fn is_called_by_communicator() -> bool {
    // The unwinder takes the loader's lock, which must not come after ours.
    let code = with_loaded(|loaded| loaded.code.clone());
    if code.is_empty() {
        return false;
    }
    let mut frames = [null_mut(); FRAMES];
    // SAFETY: there is room for that many.
    unsafe { libc::backtrace(frames.as_mut_ptr(), FRAMES as c_int) };
    frames.iter().any(|frame| code.iter().any(|range| range.contains(&frame.addr())))
}

fn with_loaded<T>(look: impl FnOnce(&Loaded) -> T) -> T {
    static LOADED: LazyLock<ShardedLock<Loaded>> = LazyLock::new(Default::default);
    watch_forks();
    let (lookups, known) = (LOOKUPS.load(Relaxed), LOADED.read().unpoisoned());
    if known.lookups == lookups {
        return look(&known);
    }
    drop(known);
    let mut found = Found::default();
    // SAFETY: `visit` takes a pointer to a `Found`.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    let has_old_ucx = found.ucx.iter().filter_map(|it| ucx_version(it)).any(|it| it < [1, 18]);
    let loaded = Loaded { lookups, code: found.code, has_old_ucx };
    let answer = look(&loaded);
    *LOADED.write().unpoisoned() = loaded;
    answer
}

#[derive(Default)]
struct Found {
    code: Vec<Range<usize>>,
    ucx: Vec<CString>,
}

/// # Safety
/// The loader calls it, with a pointer to a [`Found`].
unsafe extern "C" fn visit(
    library: *mut libc::dl_phdr_info,
    _: usize,
    found: *mut c_void,
) -> c_int {
    // SAFETY: the loader describes a library, with its path and its segments.
    let (base, path, segments, found) = unsafe {
        let it = &*library;
        let segments = slice::from_raw_parts(it.dlpi_phdr, it.dlpi_phnum.into());
        (it.dlpi_addr, CStr::from_ptr(it.dlpi_name), segments, &mut *found.cast::<Found>())
    };
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    if name.starts_with(UCX) {
        found.ucx.push(path.to_owned());
    } else if COMMUNICATORS.iter().any(|start| name.starts_with(start)) {
        for segment in segments.iter().filter(|it| it.p_type == libc::PT_LOAD) {
            let start = base.wrapping_add(segment.p_vaddr) as usize;
            found.code.push(start..start + segment.p_memsz as usize);
        }
    }
    0
}

fn ucx_version(path: &CStr) -> Option<[c_uint; 2]> {
    type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
    let [mut major, mut minor, mut release] = [0; 3];
    // SAFETY: this loads nothing, that is the function's signature, and it is open while it runs.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let function = real_dlsym()(library, c"ucp_get_version".as_ptr());
        let function = transmute::<*mut c_void, Option<GetVersion>>(function);
        let called = function.map(|get| get(&mut major, &mut minor, &mut release));
        libc::dlclose(library);
        called.map(|()| [major, minor])
    }
}
