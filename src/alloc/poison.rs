//! The debug mode's fill of a block that is being freed.

use std::sync::Arc;

use super::state::Stream;
use super::uses::StreamUses;
use crate::driver::Pattern;
use crate::error::{ErrorKind, Result};
use crate::span::Span;
use crate::stream::{Mark, Timeline, Timeout};

/// What the debug mode writes over freed memory. As any float it is a NaN.
const POISON: u8 = 0xFF;

/// Queues the poison after all known work on the block. Returns what the free must wait for beyond
/// the block's own stream, whether or not the fill failed midway.
#[must_use]
pub(super) fn poison(block: Span, stream: &Stream, uses: &StreamUses) -> Option<Mark> {
    let state = stream.state();
    let report = |error| state.shared.device.report(error);
    // A capture in the way only means that the block goes unpoisoned.
    let failure = fill(block, stream, uses).err();
    failure.into_iter().filter(|error| error.kind() != ErrorKind::Capturing).for_each(report);
    // The CPU's next block comes in no stream's order.
    state.is_cpu().then(|| {
        let queue = Timeline::new(&state.raw.device, Some(Arc::clone(&state.raw)), 0);
        let filled = Arc::new(queue).fenced_mark();
        filled.wait_on_host(Timeout::Never).map(drop).unwrap_or_else(report);
        filled
    })
}

fn fill(block: Span, stream: &Stream, uses: &StreamUses) -> Result<()> {
    let state = stream.state();
    let may_queue = state.raw.unless_claimed(true, || Ok(!state.raw.is_capturing()?))?;
    if block.len == 0 || !may_queue || !uses.try_wait_on_gpu(stream)? {
        return Ok(());
    }
    state.raw.unless_claimed(true, || {
        // A captured fill would run again at every replay, when the memory may be someone else's.
        if state.raw.is_capturing()? {
            return Ok(());
        }
        // SAFETY: the block is still allocated, and its free is ordered after this fill.
        unsafe { state.raw.fill(block, Pattern::U8(POISON), state.shared.fill_step()) }
    })
}
