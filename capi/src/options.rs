//! A pool's settings, as C gives them and as the pool's builder takes them.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;

use vmpool::Pool;
use vmpool::testing::HostCard;

use crate::versioned::Versioned;

/// A pool's settings. Zero is the default for every field but `struct_size`.
#[repr(C)]
#[derive(Default)]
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
    /// pool's memory, and none of it may be registered with NCCL or a network card. It cannot run
    /// during a graph capture.
    pub compact: bool,
    /// The most host memory that may make up for what the card, or the limit, lacks. A request takes
    /// some only if it would otherwise fail, and kernels reach that part of the block far more slowly.
    pub overflow_bytes: usize,
    /// Unless zero, load the kernel for large copies even if other code has started the context. That
    /// waits for running kernels, so none may be waiting for the host when the device is first needed.
    pub copy_kernel: usize,
    /// Unless zero, this user can see the pool with `vmpool top` once it has opened its device, and act
    /// on it with `vmpool trim` and `vmpool limit`.
    pub remote_control: usize,
    /// Unless zero, the pool gives its idle cache to this user's other pools that share, when they find
    /// the card full, and gets theirs in turn. It includes `remote_control`.
    pub share: usize,
    // A new field must start beyond the size of every released version, and leave no padding after
    // it: padding may hold garbage, which an older library would take for a field that is set.
}

// SAFETY: it starts with its size, and zero is the default for every other field.
unsafe impl Versioned for vmpool_options {
    const FIRST_SIZE: usize = offset_of!(Self, compact);
}

impl vmpool_options {
    /// A function that builds the pool, and borrows nothing from the caller.
    ///
    /// # Safety
    /// `trace_path` must be null or a C string, and the terms of `compact` must hold if it is set.
    pub(crate) unsafe fn recipe(self) -> impl Fn(usize) -> vmpool::Result<Pool> + Send + Sync {
        // SAFETY: the caller promises a C string.
        let path = || unsafe { CStr::from_ptr(self.trace_path) }.to_bytes();
        let trace = (!self.trace_path.is_null()).then(|| OsStr::from_bytes(path()).to_owned());
        move |earlier| {
            let builder = Pool::builder().device(self.device);
            let builder = builder.remote_control(self.remote_control != 0).share(self.share != 0);
            let mut builder = builder.headroom(self.headroom_bytes).overflow(self.overflow_bytes);
            if self.limit_bytes != 0 {
                builder = builder.limit(self.limit_bytes);
            }
            if self.max_chunk_bytes != 0 {
                builder = builder.max_chunk(self.max_chunk_bytes);
            }
            if self.host_card_bytes != 0 {
                builder = builder.host(HostCard::new(self.host_card_bytes));
            }
            if let Some(path) = &trace {
                let mut path = path.clone();
                if earlier > 0 {
                    path.push(format!(".context{}", earlier + 1));
                }
                builder = builder.record_trace(path);
            }
            if self.copy_kernel != 0 {
                builder = builder.copy_kernel(true);
            }
            if self.compact {
                // SAFETY: the caller has accepted these terms.
                builder = unsafe { builder.compact_before_out_of_memory() };
            }
            builder.build()
        }
    }
}
