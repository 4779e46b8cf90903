//! What the heap asks of vectors: to free one, and to give spare memory back.

use super::table::{Part, Vector, VectorId, Vectors};
use crate::driver::TagId;
use crate::error::Result;
use crate::heap::{Feature, FeatureId, Heap, HeapGuard, Key, Reclaim, SharedPart, Usage};
use crate::placement::Owner;
use crate::span::Span;
use crate::stream::Timeout;
use crate::tuning::{FEW_VECTORS, VECTOR_SLACK};

impl Feature<Heap> for Vectors {
    const ID: FeatureId = FeatureId::Vectors;

    fn free(heap: &mut Heap, _: Owner, block: Key) {
        VectorId(block).give_up_all(heap);
    }

    fn reclaim(heap: &mut HeapGuard<'_>, what: Reclaim, timeout: Timeout) -> Result<()> {
        match what {
            Reclaim::Garbage => take_back_garbage(heap, timeout),
            Reclaim::Bytes(len) => take_back_some(heap, len, timeout),
            Reclaim::All => take_back_all(heap, timeout),
        }
    }

    fn has_garbage(heap: &Heap) -> bool {
        let has_overflow = |key| VectorId(key).get(heap).parts.iter().any(Part::is_overflow);
        heap.device.overflow() > 0
            && (with_garbage(heap).next().is_some()
                || heap.deferred.keys(Self::ID).any(has_overflow))
    }

    fn usage(heap: &Heap) -> Usage {
        Usage { spare: Self::of(heap).spare(), on_host: 0 }
    }

    fn shared_part(heap: &mut Heap, block: Key) -> SharedPart {
        Self::of_mut(heap).claim(VectorId(block)).shared_part()
    }

    fn mapped(heap: &Heap) -> Vec<(Span, TagId)> {
        let parts = Self::of(heap).all().flat_map(|vector| {
            let tag = vector.tag.as_ref().map_or(TagId::NONE, |tag| tag.id);
            vector.parts.iter().map(move |it| (it.place().moved(0, vector.addresses.start), tag))
        });
        parts.collect()
    }
}

/// Takes back about `len` bytes, unless the pool can well afford to grow by those.
fn take_back_some(heap: &mut HeapGuard<'_>, len: usize, timeout: Timeout) -> Result<()> {
    let peak = Vectors::of(heap).peak_in_use;
    if len <= heap.budget.room() && heap.budget.held() + len <= peak + peak / VECTOR_SLACK {
        return Ok(());
    }
    wait_for_spares(heap, FEW_VECTORS, timeout)?;
    take_back_ready(heap, FEW_VECTORS, len).map(drop)
}

fn take_back_all(heap: &mut HeapGuard<'_>, timeout: Timeout) -> Result<()> {
    Vectors::of_mut(heap).peak_in_use = 0;
    stop_mapping_ahead(heap);
    wait_for_spares(heap, usize::MAX, timeout)?;
    // Vectors may have asked again meanwhile.
    stop_mapping_ahead(heap);
    if take_back_ready(heap, usize::MAX, usize::MAX)? > 0 {
        heap.shrink_reservations();
    }
    Ok(())
}

/// A dropped vector leaves a window, which waits for its fence. A live one must wait itself.
fn take_back_garbage(heap: &mut HeapGuard<'_>, timeout: Timeout) -> Result<()> {
    for id in with_garbage(heap).collect::<Vec<_>>() {
        let live = Vectors::of(heap).donor(id).filter(|it| !it.is_dropped);
        if let Some(given_up) = live.map(|it| it.given_up) {
            heap.wait_on_host(given_up, timeout)?;
        }
        take_back_if_ready(heap, id)?;
    }
    Ok(())
}

/// Those with spare memory that nobody can use: overflow, or that of a tag that sleeps.
fn with_garbage(heap: &Heap) -> impl Iterator<Item = VectorId> {
    let donors = Vectors::of(heap).dropped().chain(Vectors::of(heap).with_spare());
    donors.filter(|(_, vector)| vector.has_spare_overflow() || vector.is_asleep()).map(|(id, _)| id)
}

/// Waits for the work on what up to `count` live vectors have given up.
fn wait_for_spares(heap: &mut HeapGuard<'_>, count: usize, timeout: Timeout) -> Result<()> {
    let stamps = Vectors::of(heap).with_spare().take(count).map(|(_, vector)| vector.given_up);
    let marks = heap.streams.marks(stamps);
    heap.wait_on_host_for_all(marks, timeout)
}

/// Goes through up to `count` vectors of each kind until it has `enough`. Returns the bytes taken.
fn take_back_ready(heap: &mut HeapGuard<'_>, count: usize, enough: usize) -> Result<usize> {
    let vectors = Vectors::of(heap);
    let donors = vectors.dropped().rev().take(count).chain(vectors.with_spare().take(count));
    let mut taken = 0;
    for id in donors.map(|(id, _)| id).collect::<Vec<_>>() {
        if taken < enough {
            taken += take_back_if_ready(heap, id)?;
        }
    }
    Ok(taken)
}

/// A live vector may soon need other chunks at those addresses, and could not unmap these without
/// waiting. So it keeps them until their fence has passed. Returns the bytes taken.
fn take_back_if_ready(heap: &mut HeapGuard<'_>, id: VectorId) -> Result<usize> {
    let is_ready = |it: &&Vector| {
        (it.is_dropped || heap.streams.has_passed(it.given_up))
            && (it.is_asleep() || !heap.device.is_asleep())
    };
    let Some(vector) = Vectors::of(heap).donor(id).filter(is_ready) else { return Ok(0) };
    let spare = vector.mapped() - vector.capacity();
    id.while_busy(heap, |heap| id.take_back(heap)).map(|()| spare)
}

/// Waits for the background thread's step, which is a few driver calls and no fence.
fn stop_mapping_ahead(heap: &mut HeapGuard<'_>) {
    Vectors::of_mut(heap).expect_nothing();
    while Vectors::of(heap).filling.is_some() {
        heap.pause();
        Vectors::of_mut(heap).expect_nothing();
    }
}
