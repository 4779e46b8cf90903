//! Memory for allocations made during a CUDA graph capture.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use vmpool::GraphMemory;

use crate::block::allocate;
use crate::pool::{Shared, destroy, vmpool_pool};
use crate::status::{required, run, vmpool_status};

/// Part of a pool that stays mapped and reserved, even when freed, so that graphs can replay on it.
pub struct vmpool_graph_memory {
    /// A stream has one scope at a time, so threads take turns.
    memory: Mutex<GraphMemory>,
    pool: Arc<Shared>,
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
        let pool = Arc::clone(&required("pool", pool)?.0);
        let made = vmpool_graph_memory { memory: pool.open()?.graph_memory().into(), pool };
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

/// As `vmpool_alloc`, but from graph memory, so `stream` may be capturing.
///
/// # Safety
/// `stream` must stay valid until the block is freed and `memory` is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_graph_alloc(
    memory: Option<&vmpool_graph_memory>,
    size: usize,
    stream: *mut c_void,
    block: Option<&mut MaybeUninit<*mut c_void>>,
) -> vmpool_status {
    let block = block.map(|slot| slot.write(ptr::null_mut()));
    run(|| {
        let block = required("block", block)?;
        let vmpool_graph_memory { memory, pool } = required("memory", memory)?;
        // SAFETY: passed on to the caller.
        let stream = unsafe { pool.stream(stream) }?;
        let memory = memory.lock().unwrap_or_else(PoisonError::into_inner);
        let _scope = memory.scope(&stream)?;
        *block = allocate(pool, &stream, size)?;
        Ok(())
    })
}
