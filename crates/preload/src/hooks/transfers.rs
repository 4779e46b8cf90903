//! The hooks on copies and fills. The driver sees only mapped memory, and so does not do for a
//! block what it does for its own allocations:
//!
//! - refuse a range that runs past the end;
//! - copy between cards that have not been opened to each other;
//! - finish before it returns, if `SYNC_MEMOPS` is set.

use std::ffi::{c_uint, c_void};

use vmpool_sys::{CUdeviceptr, CUresult};

use super::peers;
use crate::driver::{self, Context, Device, Outcome, Stream};
use crate::state::Grant;
use crate::state::blocks::{self, Block};

/// The kinds of memory whose address is in a side's `device` field.
const DEVICE_OR_UNIFIED: [c_uint; 2] = [2, 4];

/// The stream that a call works on.
#[derive(Clone, Copy)]
pub enum On {
    /// A synchronous call's, which is a default one.
    Sync(Stream),
    Async(Stream),
}

/// A first byte, and the distance from there to the end of the last.
#[derive(Clone, Copy)]
pub struct Extent(CUdeviceptr, usize);

impl Extent {
    /// `count` elements of `size` bytes.
    pub fn line(start: CUdeviceptr, count: usize, size: usize) -> Option<Self> {
        Self::rows(start, 0, count, size, 1)
    }

    /// Several such lines, each `pitch` bytes after the last. `None` if it is empty.
    pub fn rows(
        at: CUdeviceptr,
        pitch: usize,
        count: usize,
        size: usize,
        rows: usize,
    ) -> Option<Self> {
        let last = pitch.saturating_mul(rows.checked_sub(1)?);
        (count > 0).then(|| Self(at, last.saturating_add(count.saturating_mul(size))))
    }
}

/// A `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Rectangle {
    sides: [RectangleSide; 2],
    width: usize,
    rows: usize,
}

#[repr(C)]
struct RectangleSide {
    x: usize,
    y: usize,
    kind: c_uint,
    host: *const c_void,
    device: CUdeviceptr,
    array: *const c_void,
    pitch: usize,
}

/// A `CUDA_MEMCPY3D` or a `CUDA_MEMCPY3D_PEER`.
#[repr(C)]
pub struct Cuboid {
    sides: [CuboidSide; 2],
    width: usize,
    rows: usize,
    layers: usize,
}

#[repr(C)]
struct CuboidSide {
    x: usize,
    y: usize,
    z: usize,
    level: usize,
    kind: c_uint,
    host: *const c_void,
    device: CUdeviceptr,
    array: *const c_void,
    context: *const c_void,
    pitch: usize,
    rows_per_layer: usize,
}

/// A fill, or a copy with one end in host memory.
pub fn one_sided(extent: Option<Extent>, on: On, driver: impl Fn() -> Outcome) -> Outcome {
    run([find(extent)?, None], on, driver)
}

/// A copy that names the contexts of both ends.
pub fn peer_copy(
    ends: [CUdeviceptr; 2],
    len: usize,
    on: On,
    driver: impl Fn() -> Outcome,
) -> Outcome {
    run(find_both(ends.map(|at| Extent::line(at, len, 1)))?, on, driver)
}

/// A copy to the first address from the second, which may be on different cards.
pub fn copy(ends: [CUdeviceptr; 2], len: usize, on: On, driver: impl Fn() -> Outcome) -> Outcome {
    let blocks = find_both(ends.map(|at| Extent::line(at, len, 1)))?;
    let (On::Sync(stream) | On::Async(stream)) = on;
    let end = |n: usize| {
        let context = blocks[n].and_then(|it| it.context).or_else(|| Context::holding(ends[n]));
        Some((ends[n], context?))
    };
    // The peer form needs no link between the cards, but cannot be captured.
    if reach_across(&blocks, on)
        && stream.is_capturing() == Ok(false)
        && let Some((to, from)) = end(0).zip(end(1))
    {
        let queue = matches!(on, On::Async(_)).then_some(stream);
        return run(blocks, on, || driver::copy_between(to, from, len, queue));
    }
    run(blocks, on, driver)
}

/// A two-dimensional copy.
///
/// # Safety
/// `copy` is null or readable.
pub unsafe fn rectangle(copy: *const Rectangle, on: On, driver: impl Fn() -> Outcome) -> Outcome {
    // SAFETY: passed on to the caller.
    let Some(copy) = (unsafe { copy.as_ref() }) else { return driver() };
    let extents = copy.sides.each_ref().map(|side| {
        let start = DEVICE_OR_UNIFIED.contains(&side.kind).then_some(side.device)?;
        let start = offset(start, side.y, side.pitch, side.x)?;
        Extent::rows(start, side.pitch, copy.width, 1, copy.rows)
    });
    run(find_both(extents)?, on, driver)
}

/// A three-dimensional copy.
///
/// # Safety
/// `copy` is null or readable.
pub unsafe fn cuboid(copy: *const Cuboid, on: On, driver: impl Fn() -> Outcome) -> Outcome {
    // SAFETY: passed on to the caller.
    let Some(copy) = (unsafe { copy.as_ref() }) else { return driver() };
    let extents = copy.sides.each_ref().map(|side| {
        let start = DEVICE_OR_UNIFIED.contains(&side.kind).then_some(side.device)?;
        let row = |z: usize, y| z.checked_mul(side.rows_per_layer)?.checked_add(y);
        let rows = row(copy.layers.checked_sub(1)?, copy.rows).filter(|_| copy.rows > 0)?;
        let start = offset(start, row(side.z, side.y)?, side.pitch, side.x)?;
        Extent::rows(start, side.pitch, copy.width, 1, rows)
    });
    run(find_both(extents)?, on, driver)
}

fn offset(start: CUdeviceptr, row: usize, pitch: usize, x: usize) -> Option<CUdeviceptr> {
    start.checked_add(row.checked_mul(pitch)?.checked_add(x)? as u64)
}

/// The block in which an extent starts. It fails as the driver would if the extent runs past that.
fn find(extent: Option<Extent>) -> Outcome<Option<Block>> {
    let Some(Extent(start, len)) = extent else { return Ok(None) };
    match blocks::containing(start) {
        Some(block) if !block.has_room(start, len) => Err(CUresult::INVALID_VALUE),
        found => Ok(found),
    }
}

fn find_both([first, second]: [Option<Extent>; 2]) -> Outcome<[Option<Block>; 2]> {
    Ok([find(first)?, find(second)?])
}

/// Makes the call. If the driver refuses a block of another card, it opens that and tries again.
fn run(blocks: [Option<Block>; 2], on: On, driver: impl Fn() -> Outcome) -> Outcome {
    match driver() {
        Err(CUresult::INVALID_VALUE) if reach_across(&blocks, on) => driver(),
        outcome => outcome,
    }?;
    match on {
        On::Sync(stream) if blocks.iter().flatten().any(|it| it.syncs_memops) => {
            stream.synchronize()
        }
        _ => Ok(()),
    }
}

/// Says whether a block is on another card than the one that runs the call. Its pool is then opened
/// to that one if they have a link, and its frees wait for the call's context.
fn reach_across(blocks: &[Option<Block>; 2], on: On) -> bool {
    if blocks.iter().all(Option::is_none) || Device::count() < 2 {
        return false;
    }
    let (On::Sync(stream) | On::Async(stream)) = on;
    let Ok(context) = stream.likely_context() else { return false };
    let Ok(peer) = context.device() else { return false };
    let owners = blocks.iter().flatten().map(|block| block.device).filter(|&it| it != peer);
    // If it fails, the copy gets the driver's error.
    owners.map(|owner| _ = peers::grant(Grant { owner, peer, context: Some(context) })).count() > 0
}
