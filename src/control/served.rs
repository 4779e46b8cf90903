//! Carries out the orders of other processes, beside whatever the program is doing.
//!
//! An order is a row of short steps. None of them waits for the GPU, which could ruin a capture or
//! keep a dropped pool alive. Work that is queued on free memory is polled for between them.

use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::limit::Limit;
use super::message::{Order, PoolStatus, write_reply};
use crate::error::Result;
use crate::exit;
use crate::heap::{Heap, HeapGuard, HeapLock};
use crate::ipc::Service;
use crate::observe::Stats;
use crate::relocate::Tags;
use crate::span::round_down;
use crate::stream::Timeout;
use crate::sync::Unpoisoned;
use crate::tuning::{CONTROL_POLL, REMOTE_TRIM_PATIENCE, SPARE_PATIENCE};

/// Runs a step of an order when the program allows that, or else never if the pool is done for.
pub(crate) type Gate = Box<dyn Fn(&mut dyn FnMut()) + Send + Sync>;

pub(super) struct Served {
    /// Read through each step, and emptied as the pool is dropped.
    heap: RwLock<Option<Arc<HeapLock>>>,
    limit: Arc<Limit>,
    gate: Gate,
}

impl Served {
    pub fn new(heap: &Arc<HeapLock>, limit: &Arc<Limit>, gate: Gate) -> Self {
        Self { heap: RwLock::new(Some(Arc::clone(heap))), limit: Arc::clone(limit), gate }
    }

    /// Waits for the steps under way. No later one reaches the pool or its context.
    pub fn close(&self) {
        self.heap.write().unpoisoned().take();
    }
}

impl Service for Served {
    fn serve(&self, order: &[u64], is_wanted: &dyn Fn() -> bool) -> Option<Vec<u64>> {
        let reply = Visit { pool: self, is_wanted }.carry_out(Order::read(order)?).transpose()?;
        Some(write_reply(&reply.map_err(|error| error.to_string())))
    }
}

/// One order. Its methods give `None` once the pool or the caller has gone.
struct Visit<'a> {
    pool: &'a Served,
    is_wanted: &'a dyn Fn() -> bool,
}

impl Visit<'_> {
    fn carry_out(&self, order: Order) -> Result<Option<PoolStatus>> {
        let (wanted, patience) = match order {
            Order::Status => (Some(0), Duration::ZERO),
            Order::Trim => (Some(usize::MAX), REMOTE_TRIM_PATIENCE),
            Order::Spare(bytes) => (Some(bytes), SPARE_PATIENCE),
            Order::Limit(bytes) => (self.set_limit(bytes)?, REMOTE_TRIM_PATIENCE),
        };
        let Some(wanted) = wanted else { return Ok(None) };
        let released = self.release(wanted, Instant::now() + patience)?;
        self.status(released)
    }

    fn status(&self, released: usize) -> Result<Option<PoolStatus>> {
        let figures = self.step(|heap| Ok((Stats::of(heap), cache(heap), sleeping_tags(heap))))?;
        let Some((Stats { live, held, .. }, cache, sleeping_tags)) = figures else {
            return Ok(None);
        };
        let (program, limit, first_limit) =
            (program(), self.pool.limit.get(), self.pool.limit.first());
        Ok(Some(PoolStatus {
            program,
            live,
            held,
            cache,
            released,
            limit,
            first_limit,
            sleeping_tags,
        }))
    }

    /// Gives the bytes by which the pool is over its new limit.
    fn set_limit(&self, bytes: usize) -> Result<Option<usize>> {
        self.step(|heap| {
            self.pool.limit.set(heap, bytes).map(|()| heap.budget.held().saturating_sub(bytes))
        })
    }

    /// Trims until `wanted` bytes have gone, or as many as were free at the start: a busy program
    /// never stops freeing more. Gives how many went.
    fn release(&self, mut wanted: usize, deadline: Instant) -> Result<usize> {
        let mut released = 0;
        while released < wanted {
            let Some((gone, left)) = self.step(try_trim)? else { break };
            released += gone;
            wanted = wanted.min(released + left);
            if released >= wanted || Instant::now() >= deadline {
                break;
            }
            thread::sleep(CONTROL_POLL);
        }
        Ok(released)
    }

    fn step<T>(&self, mut step: impl FnMut(&mut HeapGuard<'_>) -> Result<T>) -> Result<Option<T>> {
        let mut outcome = None;
        let mut run = || {
            let pool = self.pool.heap.read().unpoisoned();
            // Someone who was told that the pool did not answer must not be obeyed later.
            let heap = pool.as_deref().map(HeapLock::lock).filter(|_| (self.is_wanted)());
            outcome = heap.map(|mut heap| step(&mut heap));
        };
        exit::unless_exiting(|| (self.pool.gate)(&mut run));
        outcome.transpose()
    }
}

/// Gives the bytes that went, and those that may yet go.
fn try_trim(heap: &mut HeapGuard<'_>) -> Result<(usize, usize)> {
    let before = heap.device.held();
    if can_trim(heap) {
        heap.wait_for_frees(Timeout::Brief)?;
    }
    // A release changes where later blocks go, even if it finds nothing.
    if cache(heap) > 0 {
        heap.release_free(Timeout::Brief)?;
    }
    Ok((before.saturating_sub(heap.device.held()), cache(heap)))
}

fn can_trim(heap: &Heap) -> bool {
    !heap.settings.is_fixed && !heap.device.is_asleep()
}

/// The whole granules that a trim could give back once queued work and importers are done.
fn cache(heap: &Heap) -> usize {
    let Stats { cached, waiting, .. } = Stats::of(heap);
    if can_trim(heap) { round_down(cached + waiting, heap.settings.granule) } else { 0 }
}

fn sleeping_tags(heap: &Heap) -> Vec<String> {
    if heap.device.is_asleep() {
        return vec!["all".into()];
    }
    Tags::named(heap)
        .filter(|(tag, ..)| tag.is_asleep())
        .map(|(tag, ..)| tag.name.clone())
        .collect()
}

fn program() -> String {
    let name = fs::read("/proc/self/comm").unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into()
}
