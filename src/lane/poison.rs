//! The debug mode's fill of a block that is being freed.

use super::guests::Guests;
use super::handle::Stream;
use crate::backend::Pattern;
use crate::error::Result;
use crate::placement::Span;

/// What the debug mode writes over freed memory. As any float it is a NaN.
const POISON: u8 = 0xFF;

/// Queues the poison after all known work on the block.
pub(super) fn poison(block: Span, stream: &Stream, guests: &Guests) -> Result<()> {
    let lane = stream.lane();
    let may_queue = lane.raw.unasked(|| Ok(!lane.raw.is_capturing()?))?;
    if lane.shared.is_asleep() || !may_queue || !guests.try_wait_on_gpu(stream)? {
        return Ok(());
    }
    lane.raw.unasked(|| {
        // A captured fill would run again at every replay, when the memory may be someone else's.
        if lane.raw.is_capturing()? {
            return Ok(());
        }
        // SAFETY: the block is still allocated, and its free is ordered after this fill.
        unsafe { lane.raw.fill(block, Pattern::U8(POISON), lane.shared.settings.fill_step()) }?;
        // The CPU's next block comes in no stream's order.
        if lane.is_cpu() {
            lane.raw.synchronize().or_else(|_| lane.raw.synchronize())
        } else {
            Ok(())
        }
    })
}
