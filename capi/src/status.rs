//! How a failure, or a panic, reaches the caller. C gets a status, and can ask for a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use vmpool::ErrorKind;
use vmpool::internal::FirstProcess;

/// Claimed as the first pool opens. A child that is forked later must take none of this library's
/// locks, since the thread that held one may not exist there.
pub(crate) static PROCESS: FirstProcess = FirstProcess::unclaimed();

/// The outcome of a call. Later versions may add values.
#[repr(i32)] // With no fixed type, a new value would be undefined in C++ that is already compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum vmpool_status {
    /// Success.
    VMPOOL_OK = 0,
    /// An argument or a setting makes no sense.
    VMPOOL_INVALID_ARGUMENT = 1,
    /// The limit, the card or the address space is exhausted. The pool is still usable.
    VMPOOL_OUT_OF_MEMORY = 2,
    /// The pointer is not the start of a live block.
    VMPOOL_UNKNOWN_POINTER = 3,
    /// There is no usable driver or card.
    VMPOOL_NO_DRIVER = 4,
    /// A graph capture stands in the way.
    VMPOOL_CAPTURING = 5,
    /// This process was forked from one that had opened a pool.
    VMPOOL_FORKED = 6,
    /// Anything else, such as a failed driver call or a trace that cannot be written.
    VMPOOL_FAILED = 7,
    /// The pool or a tag is asleep: see `vmpool_wake`.
    VMPOOL_ASLEEP = 8,
}

use vmpool_status::*;

/// A status and its message. Boxed, so that a result stays in a register.
#[derive(Debug)]
pub struct Failure(pub Box<(vmpool_status, String)>);

/// What the Rust methods of the handles return.
pub type Outcome<T = ()> = Result<T, Failure>;

impl Failure {
    #[cold]
    pub(crate) fn new(status: vmpool_status, message: impl Display) -> Self {
        Self(Box::new((status, message.to_string())))
    }

    /// Keeps the message for `vmpool_last_error`.
    #[cold]
    pub(crate) fn report(self) -> vmpool_status {
        let (status, message) = *self.0;
        // The message is lost only if the thread is ending and its locals are gone.
        _ = LAST_ERROR.try_with(|text| text.replace(c_text(&message)));
        status
    }
}

impl From<vmpool::Error> for Failure {
    #[cold]
    fn from(error: vmpool::Error) -> Self {
        let status = match error.kind() {
            _ if error.is_out_of_memory() => VMPOOL_OUT_OF_MEMORY,
            ErrorKind::InvalidRequest => VMPOOL_INVALID_ARGUMENT,
            ErrorKind::NoDriver => VMPOOL_NO_DRIVER,
            ErrorKind::Capturing => VMPOOL_CAPTURING,
            ErrorKind::Forked => VMPOOL_FORKED,
            ErrorKind::Asleep => VMPOOL_ASLEEP,
            _ => VMPOOL_FAILED,
        };
        Self::new(status, error)
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's last failed call failed, or "" if none has. The text is valid until the
/// thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs `body` unless this is a forked child, and turns a panic into a failure. A Rust caller puts
/// this around the handles' methods, unless it has such a guard of its own.
#[inline(always)]
pub fn guard<T>(body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    if PROCESS.is_inherited() {
        let message = "a forked child cannot use vmpool once its parent has";
        return Err(Failure::new(VMPOOL_FORKED, message));
    }
    catch(body)
}

/// As [`guard`], for a caller who has seen that this is no forked child.
#[inline(always)]
pub(crate) fn catch<T>(body: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Failure::new(VMPOOL_FAILED, "a bug in vmpool: see stderr")))
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn run(body: impl FnOnce() -> Outcome) -> vmpool_status {
    guard(body).map_or_else(Failure::report, |()| VMPOOL_OK)
}

/// As [`run`], and stores the result through the parameter `name`. A failure stores `empty`.
#[inline(always)]
pub(crate) fn store<T>(
    name: &str,
    slot: Option<&mut MaybeUninit<T>>,
    empty: T,
    body: impl FnOnce() -> Outcome<T>,
) -> vmpool_status {
    let slot = slot.map(|slot| slot.write(empty));
    run(
        #[inline(always)]
        || {
            let slot = required(name, slot)?;
            body().map(|value| *slot = value)
        },
    )
}

/// As [`store`], for a new handle that C will own.
pub(crate) fn create<T>(
    name: &str,
    slot: Option<&mut MaybeUninit<*mut T>>,
    body: impl FnOnce() -> Outcome<T>,
) -> vmpool_status {
    store(name, slot, ptr::null_mut(), || body().map(Box::new).map(Box::into_raw))
}

/// Drops a handle. A forked child leaks it instead.
pub fn destroy<T>(handle: T) {
    let handle = ManuallyDrop::new(handle);
    run(|| {
        drop(ManuallyDrop::into_inner(handle));
        Ok(())
    });
}

/// Refuses a null pointer for the parameter `name`.
#[inline]
pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Outcome<T> {
    #[cold]
    fn missing(name: &str) -> Failure {
        Failure::new(VMPOOL_INVALID_ARGUMENT, format_args!("{name} is NULL"))
    }
    pointer.ok_or_else(|| missing(name))
}

pub(crate) fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}
