//! Memory for allocations made during a CUDA graph capture.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};

use vmpool::{CaptureScope, ErrorKind, GraphMemory};
use vmpool_lock::sync::Unpoisoned;

use super::block::store_block;
use super::pool::vmpool_pool;
use crate::blocks;
use crate::status::{Outcome, create, destroy, required, vmpool_status};
use crate::streams::{StreamRef, Streams};

/// The streams that have drawn on a graph memory. The pool uses them until that memory and all
/// its scopes are gone, so this is dropped after each.
type Users = Arc<Mutex<Vec<StreamRef>>>;

/// Part of a pool that stays mapped and reserved, even when freed, so that graphs can replay on it.
pub struct vmpool_graph_memory {
    memory: GraphMemory,
    users: Users,
    streams: Arc<Streams>,
}

/// While it is open, one stream allocates from a graph memory.
pub struct vmpool_capture_scope {
    _open: CaptureScope,
    _users: Users,
}

impl vmpool_graph_memory {
    /// As [`vmpool_graph_memory_create`].
    pub fn new(pool: &vmpool_pool) -> Outcome<Self> {
        let memory = pool.open()?.graph_memory();
        Ok(Self { memory, users: Users::default(), streams: Arc::clone(&pool.0) })
    }

    /// # Safety
    /// As for [`vmpool_capture_scope_open`].
    pub unsafe fn scope(&self, stream: *mut c_void) -> Outcome<vmpool_capture_scope> {
        // The driver needs room for the graph, and no other thread should trim during the capture.
        self.streams.pool.put_off.notice();
        // SAFETY: passed on to the caller.
        let stream = unsafe { self.streams.acquire(stream) }?;
        let opened = self.memory.scope(stream.get());
        // Only a refusal for another scope is sure to leave no trace of the stream in the memory.
        if !opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::Capturing) {
            stream.add_to(&mut self.users.lock().unpoisoned());
        }
        Ok(vmpool_capture_scope { _open: opened?, _users: Arc::clone(&self.users) })
    }
}

/// Makes an empty graph memory and stores it in `*memory`. Streams and graphs may share one.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_graph_memory_create(
    pool: Option<&vmpool_pool>,
    memory: Option<&mut MaybeUninit<*mut vmpool_graph_memory>>,
) -> vmpool_status {
    create("memory", memory, || vmpool_graph_memory::new(required("pool", pool)?))
}

/// Returns the memory to its pool. No graph that uses it may be running, or run again. Live blocks
/// stay valid until they are freed. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_graph_memory_destroy(memory: Option<Box<vmpool_graph_memory>>) {
    destroy(memory);
}

/// As `vmpool_alloc`, but from `memory` and aligned to 512, with no scope: for a warm-up, or for a
/// graph's inputs. While `stream` does have a scope, that comes first.
///
/// # Safety
/// `stream` must stay valid until the block is freed and `memory` is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_graph_memory_alloc(
    memory: Option<&vmpool_graph_memory>,
    size: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmpool_status {
    store_block(block, || {
        let vmpool_graph_memory { memory, users, streams } = required("memory", memory)?;
        // SAFETY: passed on to the caller.
        unsafe {
            streams.acquire(stream)?.add_to(&mut users.lock().unpoisoned());
            blocks::allocate(streams, stream, size, |on, size| memory.alloc(on, size))
        }
    })
}

/// Serves `vmpool_alloc` on `stream` from `memory`, so that the stream may capture, and stores the
/// handle that ends this in `*scope`. `memory` also takes over the stream's older blocks that are
/// freed meanwhile. A stream has one scope at a time.
///
/// It may be opened during the capture. If other threads use the pool, open it before, on the
/// thread that captures: the pool then records no event on the stream for those threads.
///
/// # Safety
/// `stream` must stay valid until the scope is closed and `memory` is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_capture_scope_open(
    memory: Option<&vmpool_graph_memory>,
    stream: *mut c_void,
    scope: Option<&mut MaybeUninit<*mut vmpool_capture_scope>>,
) -> vmpool_status {
    // SAFETY: passed on to the caller.
    create("scope", scope, || unsafe { required("memory", memory)?.scope(stream) })
}

/// Ends the scope, from any thread. Its blocks stay in the graph memory. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_capture_scope_close(scope: Option<Box<vmpool_capture_scope>>) {
    destroy(scope);
}
