//! A pool's settings, as C gives them and as the pool's builder takes them.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::{MaybeUninit, offset_of};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::NonNull;

use vmpool::Pool;
use vmpool::testing::HostCard;

use crate::status::{Result, check_struct_size};

/// A pool's settings. Zero is the default for every field but `struct_size`.
#[repr(C)]
pub struct vmpool_options {
    /// `sizeof(vmpool_options)`, by which later versions know which fields the caller has.
    pub struct_size: usize,
    /// The CUDA device's number.
    pub device: u32,
    /// Leave the device alone until it is first needed. Bad settings are reported only then.
    pub lazy: bool,
    /// The most memory that the pool may hold.
    pub limit_bytes: usize,
    /// Memory to leave free on the card.
    pub headroom_bytes: usize,
    /// The largest piece of physical memory to ask the driver for.
    pub max_chunk_bytes: usize,
    /// Use no GPU, but host memory that acts as a card of this size.
    pub host_card_bytes: usize,
    /// A file in which to record every allocation and free.
    pub trace_path: *const c_char,
    /// Keep large chunks, and compact when a request would otherwise fail. This saves the driver
    /// calls that break chunks into granules ahead of need.
    ///
    /// Compaction waits for the whole context and then unmaps live addresses for a moment. So
    /// during any allocation, no other thread, device or process may queue or run work on the
    /// pool's memory. It cannot run during a graph capture.
    pub compact: bool,
    /// The most host memory that may make up for what the card, or the limit, lacks. A request takes
    /// some only if it would otherwise fail, and kernels reach that part of the block far more slowly.
    pub overflow_bytes: usize,
    // A new field must start beyond the size of every released version: padding may hold garbage.
}

/// The size of the options in version 0.1.0.
const FIRST_SIZE: usize = offset_of!(vmpool_options, compact);

impl vmpool_options {
    /// Copies the fields that the caller has, and leaves the later ones zero.
    ///
    /// # Safety
    /// `options` must point to some version of the structure, with `struct_size` set.
    pub(crate) unsafe fn read(options: NonNull<Self>) -> Result<Self> {
        // SAFETY: every version starts with `struct_size`.
        let size = unsafe { options.cast::<usize>().read() };
        check_struct_size::<Self>(size, FIRST_SIZE)?;
        let mut whole = MaybeUninit::<Self>::zeroed();
        // SAFETY: both structures have at least `size` bytes, and zero is valid for every field.
        unsafe {
            whole.as_mut_ptr().cast::<u8>().copy_from(options.as_ptr().cast(), size);
            Ok(whole.assume_init())
        }
    }
}

/// The options, kept for when the pool opens its device.
#[derive(Default)]
pub(crate) struct Settings {
    device: u32,
    pub(crate) limit: usize,
    headroom: usize,
    overflow: usize,
    max_chunk: usize,
    pub(crate) host_card: Option<HostCard>,
    trace: Option<PathBuf>,
    compact: bool,
}

impl Settings {
    /// # Safety
    /// `options.trace_path` must be null or a C string, and the terms of `options.compact` must
    /// hold if it is set.
    pub(crate) unsafe fn new(options: &vmpool_options) -> Self {
        // SAFETY: the caller promises a C string.
        let path = || unsafe { CStr::from_ptr(options.trace_path) }.to_bytes();
        Self {
            device: options.device,
            limit: options.limit_bytes,
            headroom: options.headroom_bytes,
            overflow: options.overflow_bytes,
            max_chunk: options.max_chunk_bytes,
            host_card: (options.host_card_bytes != 0)
                .then(|| HostCard::new(options.host_card_bytes)),
            trace: (!options.trace_path.is_null()).then(|| OsStr::from_bytes(path()).into()),
            compact: options.compact,
        }
    }

    pub(crate) fn build(&self) -> vmpool::Result<Pool> {
        let mut builder =
            Pool::builder().device(self.device).headroom(self.headroom).overflow(self.overflow);
        if self.limit != 0 {
            builder = builder.limit(self.limit);
        }
        if self.max_chunk != 0 {
            builder = builder.max_chunk(self.max_chunk);
        }
        if let Some(card) = &self.host_card {
            builder = builder.host(card.clone());
        }
        if let Some(path) = &self.trace {
            builder = builder.record_trace(path);
        }
        if self.compact {
            // SAFETY: the caller of `new` accepted these terms.
            builder = unsafe { builder.compact_before_out_of_memory() };
        }
        builder.build()
    }
}
