//! Gives some cache back after an out-of-memory error, so that other libraries can start.
//!
//! A program that has filled the card and then dropped its buffers has freed nothing, as far as cuBLAS
//! or cuDNN can tell. So after the error, the pool releases memory as it is freed, until the card has
//! room for them. It does so once for each error, so a card that stays full costs nothing.

use std::sync::{Arc, Weak};

use crate::driver::MemoryKind;
use crate::error::Result;
use crate::heap::{Feature, FeatureId, Heap, HeapGuard, HeapLock, Reclaim};
use crate::placement::{Owner, Stamp};
use crate::retry;
use crate::stream::{Mark, Timeout};
use crate::tuning::REQUESTS_AFTER_FAILURE;

#[derive(Default)]
struct Debt {
    /// Room is owed for this many more requests.
    requests_left: usize,
    /// A thread is watching the fences that had not passed at a free.
    is_watched: bool,
    heap: Weak<HeapLock>,
}

fn debt(heap: &mut Heap) -> &mut Debt {
    heap.features.get_mut()
}

/// Call as a request fails for good.
pub(super) fn note_failure(heap: &mut Heap, lock: &Arc<HeapLock>) {
    let can_pay = heap.settings.kind == MemoryKind::Device && !heap.settings.is_fixed;
    if can_pay && heap.budget.lack_for_libraries() > 0 {
        let debt = debt(heap);
        (debt.requests_left, debt.heap) = (REQUESTS_AFTER_FAILURE, Arc::downgrade(lock));
    }
}

pub(super) fn note_request(heap: &mut Heap) {
    debt(heap).requests_left = debt(heap).requests_left.saturating_sub(1);
}

impl Feature<Heap> for Debt {
    const ID: FeatureId = FeatureId::Libraries;

    fn has_garbage(heap: &Heap) -> bool {
        heap.features.get::<Self>().requests_left > 0 && !heap.device.is_asleep()
    }

    fn reclaim(heap: &mut HeapGuard<'_>, what: Reclaim, timeout: Timeout) -> Result<()> {
        if what != Reclaim::Garbage || !Self::has_garbage(heap) {
            return Ok(());
        }
        if heap.usage().spare > 0 {
            heap.reclaim(Reclaim::All, timeout)?;
        }
        let frees = frees(heap);
        frees.iter().try_for_each(|mark| mark.timeline.fence(mark.epoch).map(drop))?;
        heap.wait_on_host_for_all(frees, timeout)?;
        if !pay(heap)? && heap.device.keeps_context() {
            watch(heap);
        }
        Ok(())
    }
}

/// What must pass before the streams' free granules can go.
fn frees(heap: &mut HeapGuard<'_>) -> Vec<Mark> {
    let (donors, ranges) = (heap.donors(Owner::ANYONE), &heap.space.ranges);
    let with_granules = donors.into_iter().filter(|&it| ranges.has_free_granule(it));
    let newest = |owner| Some(Stamp { owner, epoch: ranges.newest(owner)? });
    heap.streams.marks(with_granules.filter_map(newest))
}

/// Releases what is known to be finished with. False if waiting for queued work would release more.
fn pay(heap: &mut HeapGuard<'_>) -> Result<bool> {
    heap.collect(Owner::ANYONE, Timeout::NoDriverCall)?;
    // A sleep may have begun while the lock was let go.
    if Debt::has_garbage(heap) && heap.space.ranges.has_free_granule(Owner::ANYONE) {
        heap.budget.look_at_card()?;
        let lack = heap.budget.lack_for_libraries();
        if heap.release_some(lack) >= lack {
            debt(heap).requests_left = 0;
        }
    }
    Ok(!Debt::has_garbage(heap) || frees(heap).is_empty())
}

/// The program may make no further call before it starts a library. The thread only asks after
/// fences, since recording one could fall into a capture.
fn watch(heap: &mut Heap) {
    if std::mem::replace(&mut debt(heap).is_watched, true) {
        return;
    }
    let lock = Weak::clone(&debt(heap).heap);
    retry::in_background(move || {
        let Some(lock) = lock.upgrade() else { return true };
        let heap = &mut lock.lock();
        let polled = frees(heap).iter().try_for_each(|mark| mark.timeline.poll().map(drop));
        let is_done = !Debt::has_garbage(heap) || polled.and_then(|()| pay(heap)).unwrap_or(true);
        debt(heap).is_watched = !is_done;
        is_done
    });
}
