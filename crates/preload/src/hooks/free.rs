//! The hooks that free. Either takes a block of either kind, and any other address is the driver's.

use std::ops::RangeInclusive;

use vmpool_sys::{CUdeviceptr, CUresult};

use super::shortage::retry;
use crate::driver::{Context, Device, Outcome, Stream};
use crate::state::blocks::{self, Block};
use crate::state::{self, State, context_lock, pools};

/// The codes with which a capture refuses a call.
const CAPTURE_ERRORS: RangeInclusive<u32> = 900..=908;

/// `cuMemFree`. Like the driver, it waits for the GPU unless the block is stream-ordered.
pub fn plain(address: CUdeviceptr, driver: impl Fn() -> Outcome) -> Outcome {
    let Some(block) = find(address)? else { return driver() };
    if block.mempool.is_none() {
        wait_for_peers(block.device)?;
        block.context.map_or(Ok(()), |it| wait_for(it, |state| state.pool_of(it).is_some()))?;
    }
    let Some(pool) = block.context.and_then(pools::lock) else { return free_survivor(address) };
    pool.free(address)
}

/// `cuMemFreeAsync`.
pub fn ordered(address: CUdeviceptr, stream: Stream, driver: impl Fn() -> Outcome) -> Outcome {
    let Some(block) = find(address)? else { return driver() };
    // A graph can free only what a graph has allocated.
    if state::has_capture() && stream.is_capturing()? {
        return Err(CUresult::INVALID_VALUE);
    }
    let is_foreign = Some(stream.context()?) != block.context;
    if is_foreign && block.context.is_some() {
        // The pool can put no fence on that stream.
        stream.synchronize()?;
    }
    let Some(pool) = block.context.and_then(pools::lock) else { return free_survivor(address) };
    let is_its_own = stream == block.stream && stream != Stream::PER_THREAD;
    pool.free_after(address, (!is_foreign && !is_its_own).then_some(stream))
}

/// The block that starts at `address`. `None` if the address is not ours.
fn find(address: CUdeviceptr) -> Outcome<Option<Block>> {
    match blocks::containing(address) {
        Some(block) if block.start != address => Err(CUresult::INVALID_VALUE),
        found => Ok(found),
    }
}

/// Forgets a block that has outlived its context. Its memory stays mapped.
fn free_survivor(address: CUdeviceptr) -> Outcome {
    blocks::remove(address, None).map(drop).ok_or(CUresult::INVALID_VALUE)
}

/// Waits for the other contexts that could touch a plain block of `owner`.
fn wait_for_peers(owner: Device) -> Outcome {
    let grants = state::read().grants_of(owner);
    for grant in grants {
        let Some(context) = grant.context else { continue };
        match wait_for(context, |state| state.grants.contains(&grant)) {
            Err(code) if code == CUresult::OUT_OF_MEMORY || CAPTURE_ERRORS.contains(&code.0) => {
                return Err(code);
            }
            // A peer that has failed runs nothing.
            _ => {}
        }
    }
    Ok(())
}

/// Waits for all work in a context, unless it has ended meanwhile.
fn wait_for(context: Context, is_alive: impl Fn(&State) -> bool) -> Outcome {
    retry(|| {
        let _guard = context_lock::shared(context);
        if !is_alive(&state::read()) {
            return Ok(());
        }
        if state::has_capture() { context.free_a_byte() } else { context.synchronize() }
    })
}
