//! The few calls of NVML that list a card's processes. The library is loaded at first use.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;
use std::{mem, ptr};

type Handle = *mut c_void;
type Init = unsafe extern "C" fn() -> c_int;
type Find = unsafe extern "C" fn(bus_id: *const c_char, card: *mut Handle) -> c_int;
type List = unsafe extern "C" fn(card: Handle, len: *mut c_uint, entries: *mut Entry) -> c_int;
/// Room for an `nvmlProcessInfo_t` of any release.
type Entry = [u64; 8];

const SUCCESS: c_int = 0;
const MAX_ENTRIES: usize = 8;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(Nvml::load);

struct Nvml {
    find: Find,
    compute: List,
    graphics: List,
}

/// How many processes have a context of each kind.
pub(super) struct Counts {
    pub compute: c_uint,
    pub graphics: c_uint,
}

/// `None` if NVML is missing or will not say, or if there are more than a few.
pub(super) fn count_processes(bus_id: &str) -> Option<Counts> {
    let (nvml, bus_id) = (NVML.as_ref()?, CString::new(bus_id).ok()?);
    let mut card = ptr::null_mut();
    // SAFETY: it reads a C string and writes a handle.
    if unsafe { (nvml.find)(bus_id.as_ptr(), &mut card) } != SUCCESS {
        return None;
    }
    let count = |list: List| {
        let (mut len, mut entries) = (MAX_ENTRIES as c_uint, [Entry::default(); MAX_ENTRIES]);
        // SAFETY: the handle is NVML's, and there is room for `len` entries.
        (unsafe { list(card, &mut len, entries.as_mut_ptr()) } == SUCCESS).then_some(len)
    };
    Some(Counts { compute: count(nvml.compute)?, graphics: count(nvml.graphics)? })
}

impl Nvml {
    /// NVML counts its initialisations, so a program's own `nvmlShutdown` leaves this one standing.
    fn load() -> Option<Self> {
        // SAFETY: the library's initialisers ask nothing of the program that loads it.
        let library = unsafe { libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW) };
        if library.is_null() {
            return None;
        }
        // SAFETY: each type is its symbol's documented signature, and the library is never closed.
        unsafe {
            let symbol = |name: &CStr| libc::dlsym(library, name.as_ptr());
            let list = |name| mem::transmute::<Handle, Option<List>>(symbol(name));
            let init = mem::transmute::<Handle, Option<Init>>(symbol(c"nvmlInit_v2"))?;
            let find = symbol(c"nvmlDeviceGetHandleByPciBusId_v2");
            let nvml = Self {
                find: mem::transmute::<Handle, Option<Find>>(find)?,
                compute: list(c"nvmlDeviceGetComputeRunningProcesses_v3")?,
                graphics: list(c"nvmlDeviceGetGraphicsRunningProcesses_v3")?,
            };
            (init() == SUCCESS).then_some(nvml)
        }
    }
}
