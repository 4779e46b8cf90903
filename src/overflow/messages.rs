//! What users are told: that the pool has overflowed, or why overflow did not help.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::bytes::Bytes;
use crate::error::{Error, ErrorKind, Overflow};
use crate::heap::{Heap, HeapGuard};

/// Adds to an out-of-memory error what overflow could do for the request. `barred` names the
/// request, if it is of a kind that never overflows.
pub(crate) fn note_prospects(heap: &Heap, error: &mut Error, barred: Option<&'static str>) {
    let (bound, used) = (heap.settings.overflow, heap.device.overflow());
    let could_help = bound > 0 && matches!(error.kind(), ErrorKind::Limit | ErrorKind::CardFull);
    if let Some(shortage) = error.shortage_mut().filter(|_| could_help) {
        shortage.overflow = barred.map_or(Overflow::Bounded { bound, used }, Overflow::Barred);
    }
}

/// Adds to an out-of-memory error that the driver refused host memory too.
pub(crate) fn note_refusal(heap: &Heap, error: &mut Error, refusal: Error) {
    if let Some(shortage) = error.shortage_mut() {
        shortage.overflow = Overflow::Refused { bound: heap.settings.overflow, error: refusal };
    }
}

/// Says once in a process why it has become slow.
pub(crate) fn announce(heap: &mut HeapGuard<'_>) {
    static IS_ANNOUNCED: AtomicBool = AtomicBool::new(false);
    if heap.usage().on_host > 0 && !IS_ANNOUNCED.swap(true, Relaxed) {
        let (device, bound) = (heap.device.backend().ordinal(), Bytes(heap.settings.overflow));
        let line = format!(
            "vmpool: the pool on device {device} is full, and overflows to host memory (up to \
             {bound}). Work on that memory is slow until it is freed.\n"
        );
        // Standard error may be a pipe that is full, or closed.
        _ = heap.unlocked(|| io::stderr().write_all(line.as_bytes()));
    }
}
