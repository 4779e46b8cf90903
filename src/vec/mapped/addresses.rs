//! Addresses for a new vector: those of a dropped one, with its memory, or else new ones.

use super::spares::{are_addresses_scarce, with_margin};
use super::table::{Growth, VectorId, Vectors};
use crate::error::{ErrorKind, Result};
use crate::heap::{Heap, HeapGuard};
use crate::placement::{Owner, Stamp, Use};
use crate::span::{Span, round_down, round_up};
use crate::stream::Timeout;
use crate::tuning::{
    EARLY_VECTORS_SHARE, MAX_DROPPED_VECTORS, MAX_SPENT_WINDOWS, MIN_VECTOR_ADDRESSES,
    NEW_VECTOR_MARGIN_SHARE, SEARCH_DEPTH, VECTOR_ADDRESS_FACTOR,
};

/// A vector of no capacity, with addresses for `growth`. It takes over a dropped one if it can.
pub(super) fn open_vector(
    heap: &mut HeapGuard<'_>,
    owner: Owner,
    growth: Growth,
) -> Result<VectorId> {
    if !growth.adopts {
        // Such vectors leave windows behind that nobody can take over.
        while let Some(id) = dropped_fork(heap) {
            id.while_busy(heap, |heap| id.take_back(heap))?;
        }
        // A program that is far ahead of its stream would otherwise take every address.
        if heap.space.windows.spent().count() > MAX_SPENT_WINDOWS {
            let marks = heap.streams.marks(heap.space.windows.spent_frees());
            heap.wait_on_host_for_all(marks, Timeout::Never)?;
        }
        heap.evict_windows(0, Timeout::Zero)?;
    } else if let Some(id) = adopt(heap, owner, growth)? {
        return Ok(id);
    }
    let oldest = Vectors::of(heap).dropped().rev().map(|(id, _)| id).nth(MAX_DROPPED_VECTORS);
    if let Some(oldest) = oldest {
        oldest.while_busy(heap, |heap| oldest.take_back(heap))?;
        heap.evict_windows(0, Timeout::Zero)?;
    }
    heap.bound_windows(growth.len)?;
    let addresses = reserve_addresses(heap, growth, NEW_VECTOR_MARGIN_SHARE)?;
    let id = Vectors::add(heap, owner, addresses, growth);
    id.get_mut(heap).is_in_reservation = heap.streams.of(owner).is_private;
    Ok(id)
}

/// Whether a vector that would still fit a block should take over a dropped one. The block would
/// likely be cut from that very memory, which would then have to be mapped all over again.
pub(super) fn is_worth_adopting_early(heap: &Heap, owner: Owner, growth: Growth) -> bool {
    let granule = heap.settings.granule;
    let first = first_dropped(heap, owner, growth).and_then(|id| id.get(heap).parts.first());
    let starts_small = first.is_some_and(|part| part.primary.len == granule);
    // The granule counts as live from then on, so few may have one that they do not need.
    let are_few =
        Vectors::of(heap).live_count() * granule < heap.budget.capacity() / EARLY_VECTORS_SHARE;
    starts_small && are_few && heap.budget.has_plenty()
}

/// Addresses for a vector of `growth`. Unless those are scarce, they are so many that it will seldom
/// outgrow them. Otherwise they have room for a `share` of its length more.
pub(super) fn reserve_addresses(heap: &mut Heap, growth: Growth, share: usize) -> Result<Span> {
    let (granule, align) = (heap.settings.granule, growth.align.max(heap.settings.granule));
    let least = round_up(growth.max_len.unwrap_or(growth.len), granule);
    let wanted = match are_addresses_scarce(heap) {
        true => with_margin(growth.len, share),
        false => growth.len.saturating_mul(VECTOR_ADDRESS_FACTOR).max(MIN_VECTOR_ADDRESSES),
    };
    let most = heap.budget.capacity() + heap.settings.overflow;
    let mut len = growth.max_len.map_or(round_up(wanted.min(most), granule).max(least), |_| least);
    let spare_needed = if are_addresses_scarce(heap) { least } else { len };
    if let Some(spare) = heap.pages.addresses.take_spare(spare_needed, len, align) {
        return Ok(spare);
    }
    loop {
        match heap.pages.reserve(len, align) {
            Err(error) if error.kind() == ErrorKind::AddressSpace && len > least => {
                len = round_down(len / 4, granule).max(least);
            }
            outcome => return outcome,
        }
    }
}

fn adopt(heap: &mut HeapGuard<'_>, owner: Owner, growth: Growth) -> Result<Option<VectorId>> {
    if let Some(id) = adopt_dropped(heap, owner, growth) {
        return Ok(Some(id));
    }
    let dropped = Vectors::of(heap).dropped().take(MAX_DROPPED_VECTORS);
    let marks = heap.streams.marks(dropped.map(|(_, vector)| vector.given_up));
    heap.wait_on_host_for_all(marks, Timeout::Brief)?;
    Ok(adopt_dropped(heap, owner, growth).or_else(|| adopt_window(heap, owner, growth)))
}

/// Takes over the first dropped vector that suits. So when an iteration repeats, each of its vectors finds
/// the memory that it grew into before.
fn adopt_dropped(heap: &mut Heap, owner: Owner, growth: Growth) -> Option<VectorId> {
    let id = first_dropped(heap, owner, growth)?;
    id.revive(heap, owner, growth);
    Some(id)
}

/// Takes over the window of a vector whose memory went back to the heap and is free again.
fn adopt_window(heap: &mut Heap, owner: Owner, growth: Growth) -> Option<VectorId> {
    let now = heap.streams.of(owner).now();
    heap.space.join_neighbours(owner, SEARCH_DEPTH);
    let suits = |addresses, frees: &[Stamp]| {
        frees.iter().chain([&now]).all(|&stamp| suits(heap, addresses, stamp, owner, growth))
    };
    let free = heap.space.free_by_address(owner, SEARCH_DEPTH);
    let spot = heap.space.windows.find_for_vector(&free, suits)?;
    // Each part is one range, so no chunk may lie in two.
    if spot.pieces.iter().any(|it| heap.space.chunks.cover(it.span) != it.span) {
        return None;
    }
    let addresses = heap.space.windows.remove(spot.window);
    let id = Vectors::add(heap, owner, addresses, growth);
    id.get_mut(heap).given_up = now;
    let ranges = heap.space.ranges.take_all(&spot.pieces, Use::Pending);
    id.attach(heap, ranges);
    Some(id)
}

fn dropped_fork(heap: &Heap) -> Option<VectorId> {
    let mut last = Vectors::of(heap).dropped().rev().take(MAX_DROPPED_VECTORS);
    last.find(|(_, vector)| vector.window.is_some()).map(|(id, _)| id)
}

fn first_dropped(heap: &Heap, owner: Owner, growth: Growth) -> Option<VectorId> {
    let found = Vectors::of(heap).dropped().take(MAX_DROPPED_VECTORS).find(|(_, it)| {
        let is_garbage = it.is_asleep() || heap.device.overflow() > 0 && it.has_spare_overflow();
        it.window.is_none()
            && !is_garbage
            && !it.is_in_reservation
            && suits(heap, it.addresses, it.given_up, owner, growth)
    });
    found.map(|(id, _)| id)
}

/// Whether a new vector could have these addresses, last used at `stamp`.
fn suits(heap: &Heap, addresses: Span, stamp: Stamp, owner: Owner, growth: Growth) -> bool {
    let first_chunk = heap.pages.around(addresses.start).map_or(0, |it| it.span.len);
    // Until the fence passes, the first chunk could not make way for a smaller one.
    let starts_small = first_chunk <= 2 * growth.len.max(heap.settings.granule / 2);
    addresses.len >= growth.max_len.unwrap_or(growth.len)
        && addresses.start.is_multiple_of(growth.align)
        && (heap.streams.has_passed(stamp) || stamp.owner == owner && starts_small)
}
