//! Finds functions as if this library were not there.
//!
//! Nothing here allocates or locks: a replacement for `malloc` may call `dlsym` as it starts.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

pub type Address = NonNull<c_void>;

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The first version of `dlsym`, which every later glibc has too.
const DLSYM_VERSION: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// An address that is searched for until it is found.
pub struct Remembered(AtomicPtr<c_void>);

impl Remembered {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    #[inline]
    pub fn or_find(&self, find: impl FnOnce() -> Option<Address>) -> Option<Address> {
        let keep = |found: &Address| self.0.store(found.as_ptr(), Release);
        NonNull::new(self.0.load(Acquire)).or_else(|| find().inspect(keep))
    }
}

/// The C library's `dlsym`.
pub fn real_dlsym() -> Dlsym {
    static DLSYM: Remembered = Remembered::new();
    // SAFETY: both names are C strings.
    let find =
        || unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), DLSYM_VERSION.as_ptr()) };
    let found = DLSYM.or_find(|| NonNull::new(find())).expect("this library is linked to glibc");
    // SAFETY: that is the type of `dlsym`.
    unsafe { transmute::<Address, Dlsym>(found) }
}

/// What a library that comes after this one exports as `name`.
pub fn next(name: &CStr) -> Option<Address> {
    // SAFETY: the name is a C string.
    let found = unsafe { real_dlsym()(libc::RTLD_NEXT, name.as_ptr()) };
    // A tail call would search from whoever called this library. A volatile read must come after.
    // SAFETY: it reads a local.
    NonNull::new(unsafe { (&raw const found).read_volatile() })
}

/// The driver's function, if the program has loaded the driver.
pub fn in_loaded_driver(name: &CStr) -> Option<Address> {
    in_driver(name, libc::RTLD_NOLOAD)
}

/// The driver's function, for a program that has called it.
pub fn to_call(name: &CStr) -> Option<Address> {
    in_driver(name, 0).or_else(|| next(name))
}

fn in_driver(name: &CStr, flags: c_int) -> Option<Address> {
    // Never closed, so the addresses stay valid even if the program closes its own handle.
    static DRIVER: Remembered = Remembered::new();
    // SAFETY: the driver's initialisers ask nothing of the program that loads it.
    let open = || unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | flags) };
    let driver = DRIVER.or_find(|| NonNull::new(open()))?;
    // SAFETY: the library is open, and the name is a C string.
    NonNull::new(unsafe { real_dlsym()(driver.as_ptr(), name.as_ptr()) })
}

/// The driver's function of this name, as an `Option` of a function with these parameters.
/// It must be used in an `unsafe` block, whose author vouches for their types.
macro_rules! driver_function {
    ($name:ident($($type:ty),*)) => {{
        use $crate::driver::loader::{self, Remembered, symbol, to_call};
        type Function = unsafe extern "C" fn($($type),*) -> vmpool_sys::CUresult;
        static FOUND: Remembered = Remembered::new();
        let found = FOUND.or_find(|| to_call(symbol!($name)));
        found.map(|address| std::mem::transmute::<loader::Address, Function>(address))
    }};
}

/// An identifier as a C string.
macro_rules! symbol {
    ($name:ident) => {
        const {
            match std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            }
        }
    };
}

pub(crate) use {driver_function, symbol};
