//! Memory for allocations made during a CUDA graph capture.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, Mutex};

use vmpool::{CaptureScope, ErrorKind, GraphMemory, Stream};
use vmpool_lock::sync::Unpoisoned;

use super::pool::{destroy, streams_of, vmpool_pool};
use crate::blocks;
use crate::status::{required, run, vmpool_status};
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

/// Makes an empty graph memory and stores it in `*memory`. Streams and graphs may share one.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_graph_memory_create(
    pool: Option<&vmpool_pool>,
    memory: Option<&mut MaybeUninit<*mut vmpool_graph_memory>>,
) -> vmpool_status {
    let memory = memory.map(|slot| slot.write(ptr::null_mut()));
    run(|| {
        let memory = required("memory", memory)?;
        let streams = Arc::clone(streams_of(pool)?);
        let made = vmpool_graph_memory {
            memory: streams.pool.open()?.graph_memory(),
            users: Users::default(),
            streams,
        };
        *memory = Box::into_raw(Box::new(made));
        Ok(())
    })
}

/// Returns the memory to its pool. No graph that uses it may be running, or run again. Live blocks
/// stay valid until they are freed. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_graph_memory_destroy(memory: Option<Box<vmpool_graph_memory>>) {
    destroy(memory, |_| ());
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
    let block = block.map(|slot| slot.write(ptr::null_mut()));
    run(|| {
        let block = required("block", block)?;
        let vmpool_graph_memory { memory, users, streams } = required("memory", memory)?;
        // SAFETY: passed on to the caller.
        unsafe { streams.acquire(stream) }?.add_to(&mut users.lock().unpoisoned());
        let take = |on: &Stream, size| memory.alloc(on, size);
        if size > 0 {
            // SAFETY: passed on to the caller.
            let address = unsafe { blocks::allocate(streams, stream, size, take) }?;
            *block = ptr::with_exposed_provenance_mut(address);
        }
        Ok(())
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
    let scope = scope.map(|slot| slot.write(ptr::null_mut()));
    run(|| {
        let scope = required("scope", scope)?;
        let vmpool_graph_memory { memory, users, streams } = required("memory", memory)?;
        // The driver needs room for the graph, and no other thread should trim during the capture.
        streams.pool.put_off.notice();
        // SAFETY: passed on to the caller.
        let stream = unsafe { streams.acquire(stream) }?;
        let opened = memory.scope(stream.get());
        // Only a refusal for another scope is sure to leave no trace of the stream in the memory.
        if !opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::Capturing) {
            stream.add_to(&mut users.lock().unpoisoned());
        }
        let opened = vmpool_capture_scope { _open: opened?, _users: Arc::clone(users) };
        *scope = Box::into_raw(Box::new(opened));
        Ok(())
    })
}

/// Ends the scope, from any thread. Its blocks stay in the graph memory. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_capture_scope_close(scope: Option<Box<vmpool_capture_scope>>) {
    destroy(scope, |_| ());
}
