//! Takes host memory for the part of a request that the card cannot give, and counts it.

use rustc_hash::FxHashMap;

use crate::driver::{Address, Purpose, Source};
use crate::error::Result;
use crate::heap::{Attempt, Feature, FeatureId, Heap, HeapGuard, Key, Origin, Usage};
use crate::placement::{Owner, Request, Stitch, StitchedId, WindowId};
use crate::span::{Span, round_down, round_up};

/// No real address is as high.
const NOWHERE: usize = 1 << 62;

#[derive(Default)]
struct OverflowState {
    /// The host bytes of each window that has a block in it.
    windows: FxHashMap<WindowId, usize>,
    /// The part of a granule that no block has had yet. Short blocks are cut from its front.
    rest: Option<(WindowId, Span)>,
    /// The bytes that blocks and vectors keep. Any others only wait to be released.
    taken: usize,
    /// Set aside for chunks that threads are creating with the heap unlocked.
    promised: usize,
    /// The bytes of all chunks that [`map_chunks`] has ever made.
    named: usize,
}

impl Feature<Heap> for OverflowState {
    const ID: FeatureId = FeatureId::Overflow;

    fn free(heap: &mut Heap, owner: Owner, block: Key) {
        if let Some(window) = heap.space.windows.left_empty_by(StitchedId(block)) {
            let host = state(heap);
            host.taken -= host.windows.remove(&window).unwrap_or(0);
            host.rest.take_if(|(open, _)| *open == window);
        }
        heap.free(owner, Origin::Stitched(StitchedId(block)));
    }

    fn has_garbage(heap: &Heap) -> bool {
        let created = heap.device.overflow();
        let is_free_deferred = || heap.deferred.keys(Self::ID).next().is_some();
        created > 0 && (created > Self::usage(heap).on_host || is_free_deferred())
    }

    fn usage(heap: &Heap) -> Usage {
        Usage { on_host: heap.features.get::<Self>().taken, spare: 0 }
    }
}

fn state(heap: &mut Heap) -> &mut OverflowState {
    heap.features.get_mut()
}

/// Places a block on all that the card can give, with host memory after it.
pub(crate) fn allocate(
    heap: &mut HeapGuard<'_>,
    request: Request,
    attempt: Attempt,
) -> Result<(Address, Origin)> {
    heap.device.check_awake()?;
    let granule = heap.settings.granule;
    let is_short = request.len <= granule;
    if is_short && let Some(found) = cut_from_rest(heap, request) {
        return Ok(found);
    }
    let (stitch, on_host) =
        if is_short { (Stitch::default(), granule) } else { divide(heap, request, attempt)? };
    let (address, block, window) =
        within_bound(heap, on_host, |heap| heap.stitch(request, &stitch, on_host))?;
    // Another thread may have made room on the card since the last try.
    if on_host == 0 {
        return Ok((address, Origin::Stitched(block)));
    }
    let host = state(heap);
    host.windows.insert(window, on_host);
    host.taken += on_host;
    let rest = Span::between(address + request.len, address + granule);
    if is_short && host.rest.is_none_or(|(_, longest)| longest.len < rest.len) {
        host.rest = Some((window, rest));
    }
    Ok((address, Origin::Feature(FeatureId::Overflow, block.0)))
}

/// Short blocks share a granule of host memory, which goes with the last of them.
fn cut_from_rest(heap: &mut Heap, request: Request) -> Option<(Address, Origin)> {
    let (window, rest) = state(heap).rest?;
    let span = rest.fit(request.len, request.align)?;
    state(heap).rest = Some((window, Span::between(span.end(), rest.end())));
    let block = heap.space.windows.enter(window, Vec::new());
    Some((span.start, Origin::Feature(FeatureId::Overflow, block.0)))
}

/// What the card can give for `request`, free or new, and the whole granules that the host must.
pub(crate) fn divide(heap: &Heap, request: Request, attempt: Attempt) -> Result<(Stitch, usize)> {
    let granule = heap.settings.granule;
    let stitch = heap.space.stitch(request, attempt.effort.depth(), |_| false);
    let room = heap.budget.room().saturating_sub(attempt.overflow.unwrap_or(0));
    let missing = stitch.missing.min(round_down(room, granule));
    let on_host = round_up(stitch.missing - missing, granule);
    check_bound(heap, on_host)?;
    Ok((Stitch { missing, ..stitch }, on_host))
}

/// Maps new host chunks at `addresses`, which the caller owns and later unmaps. Each gets a made-up
/// primary address that no other chunk has, which serves only as its name.
pub(crate) fn map_chunks(heap: &mut HeapGuard<'_>, addresses: Span) -> Result<Vec<Span>> {
    let chunks = || addresses.tiles(heap.settings.max_chunk);
    let batch = heap.pages.batch(chunks().map(|it| (it, Source::New(Purpose::Overflow))));
    within_bound(heap, addresses.len, |heap| heap.map(batch))?;
    let host = state(heap);
    let names = Span { start: NOWHERE + host.named, ..addresses };
    host.named += addresses.len;
    host.taken += addresses.len;
    Ok(names.tiles(heap.settings.max_chunk).collect())
}

/// Notes that a chunk from [`map_chunks`] only waits to be unmapped.
pub(crate) fn give_up_chunk(heap: &mut Heap, name: Span) {
    state(heap).taken -= name.len;
}

/// Runs `create`, which makes `len` bytes of host memory, if the pool's bound allows those.
fn within_bound<'a, T>(
    heap: &mut HeapGuard<'a>,
    len: usize,
    create: impl FnOnce(&mut HeapGuard<'a>) -> Result<T>,
) -> Result<T> {
    check_bound(heap, len)?;
    state(heap).promised += len;
    heap.finally(create, |heap| state(heap).promised -= len)
}

fn check_bound(heap: &Heap, len: usize) -> Result<()> {
    let needed = heap.device.overflow() + heap.features.get::<OverflowState>().promised + len;
    if len == 0 || needed <= heap.settings.overflow { Ok(()) } else { Err(heap.budget.no_room()) }
}
