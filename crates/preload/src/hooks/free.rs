//! The hooks that free. Either takes a block of either kind, and any other address is the driver's.

use std::ops::RangeInclusive;
use std::ptr::without_provenance_mut;

use vmpool_sys::{CUdeviceptr, CUresult};

use super::shortage::retry;
use crate::driver::{Context, Device, Outcome, Stream};
use crate::state::blocks::{self, Block};
use crate::state::ledger::{self, Holder};
use crate::state::{self, State, context_lock, pools};

/// The codes with which a capture refuses a call.
const CAPTURE_ERRORS: RangeInclusive<u32> = 900..=908;

/// `cuMemFree`. Like the driver, it waits for the GPU unless the block is stream-ordered.
pub fn plain(address: CUdeviceptr, driver: impl Fn() -> Outcome) -> Outcome {
    let Some(block) = find(address)? else { return leave(address, driver) };
    block.context.filter(|_| block.mempool.is_none()).map(finish_late);
    wait_and_free(block)
}

/// Frees the context's blocks that had to stay during a capture, and says whether there were any.
pub fn finish_late(context: Context) -> bool {
    let is_due = |block: &Block| block.context == Some(context);
    if !state::read().late_frees.iter().any(is_due) || state::has_capture() {
        return false;
    }
    let due = Vec::from_iter(state::write().late_frees.extract_if(.., |it| is_due(it)));
    let is_live =
        |block: &Block| blocks::containing(block.start).is_some_and(|it| it.id == block.id);
    due.into_iter().filter(is_live).for_each(|block| _ = wait_and_free(block));
    true
}

fn wait_and_free(block: Block) -> Outcome {
    if let Some(context) = block.context.filter(|_| block.mempool.is_none()) {
        let is_alive = |state: &State| state.pool_of(context).is_some();
        match wait_for_peers(block.device).and_then(|()| wait_for(context, is_alive)) {
            // The only wait that spares a capture needs a little memory.
            Err(CUresult::OUT_OF_MEMORY) => {
                state::write().late_frees.push(block);
                return Ok(());
            }
            outcome => outcome?,
        }
    }
    match block.context.and_then(pools::lock) {
        Some(pool) => pool.free(block.start),
        None => free_survivor(block.start),
    }
}

/// Has the driver free what it has allocated.
fn leave(address: CUdeviceptr, driver: impl Fn() -> Outcome) -> Outcome {
    ledger::end(Holder::Allocation, address..address.saturating_add(1), driver)
}

/// `cuMemFreeAsync`.
pub fn ordered(address: CUdeviceptr, stream: Stream, driver: impl Fn() -> Outcome) -> Outcome {
    let Some(block) = find(address)? else { return leave(address, driver) };
    // A graph can free only what a graph has allocated.
    if state::has_capture() && stream.is_capturing()? {
        return Err(CUresult::INVALID_VALUE);
    }
    let is_foreign = Some(stream.context()?) != block.context;
    if is_foreign {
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

/// Frees a block that has outlived its context, and that no work uses any more.
fn free_survivor(address: CUdeviceptr) -> Outcome {
    blocks::remove(address, None).ok_or(CUresult::INVALID_VALUE)?;
    vmpool_c::vmpool_free(without_provenance_mut(address as usize));
    pools::trim_ended();
    Ok(())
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
