//! Keeps freed host memory as it is until an execution is over.
//!
//! A use of a destroyed state then meets the marks that its drop left, and fails by name. Otherwise
//! it would meet whatever was allocated there next.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

#[global_allocator]
static ALLOCATOR: Quarantine = Quarantine;

thread_local! {
    /// `None` outside an execution, and while the list itself grows.
    static FREED: Cell<Option<Vec<(*mut u8, Layout)>>> = const { Cell::new(None) };
}

struct Quarantine;

// SAFETY: it is the system's allocator, with some frees put off.
unsafe impl GlobalAlloc for Quarantine {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        match FREED.try_with(Cell::take) {
            Ok(Some(mut freed)) => {
                freed.push((memory, layout));
                FREED.set(Some(freed));
            }
            // SAFETY: the caller's promise.
            _ => unsafe { System.dealloc(memory, layout) },
        }
    }
}

/// Puts off this real thread's frees, and so those of all loom's threads, until `run` returns.
pub fn during<T>(run: impl FnOnce() -> T) -> T {
    FREED.set(Some(Vec::new()));
    let outcome = run();
    for (memory, layout) in FREED.take().into_iter().flatten() {
        // SAFETY: `dealloc` was given these, and has not passed them on.
        unsafe { System.dealloc(memory, layout) };
    }
    outcome
}
