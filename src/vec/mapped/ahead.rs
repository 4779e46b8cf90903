//! The thread that maps a vector's next memory before the vector needs it.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use super::table::{VectorId, Vectors};
use crate::alloc::{Block, Stream};
use crate::error::Result;
use crate::exit;
use crate::fork::Process;
use crate::heap::{Attempt, Feature, Heap, HeapGuard, Reclaim};
use crate::placement::Effort;
use crate::stream::Timeout;
use crate::sync::Unpoisoned;
use crate::tuning::{AHEAD_DELAY, MAX_AHEAD_DELAYS, VECTOR_SLACK};

/// A growable block's link to the thread. Drop it before the block: that waits for the thread to let go.
pub(crate) struct Ahead {
    stream: Stream,
    id: VectorId,
    /// The most that it has asked for, in bytes.
    asked: usize,
    order: Arc<Order>,
}

struct Order {
    /// The most to map in one step.
    piece: usize,
    /// Locked during a step, and `None` once the order has ended.
    vector: Mutex<Option<(Stream, VectorId)>>,
}

impl Ahead {
    /// `None` if the block cannot grow, or is a reservation's, which would not be charged.
    pub fn new(block: &Block, piece: usize) -> Option<Self> {
        let stream = block.stream();
        let id = block.vector_id().filter(|_| block.is_growable())?;
        (!stream.state().is_reservation()).then(|| {
            let order = Arc::new(Order { piece, vector: Mutex::new(Some((stream.clone(), id))) });
            Self { stream: stream.clone(), id, asked: 0, order }
        })
    }

    /// Has the next request count as new, since a shortage may have cancelled the last.
    pub fn renew(&mut self) {
        self.asked = 0;
    }

    /// Asks for `len` bytes in all, which are whole granules, unless it has asked for as many.
    pub fn ask(&mut self, len: usize) {
        if len <= self.asked {
            return;
        }
        self.asked = len;
        let Ok(mut heap) = self.stream.state().shared.heap.enter() else { return };
        let vector = self.id.get(&heap);
        // Overflow that it has given up must go, and would be kept if it expected to grow.
        if len > vector.mapped() && !vector.has_spare_overflow() {
            self.id.expect(&mut heap, len);
            drop(heap);
            enqueue(Arc::clone(&self.order));
        }
    }
}

impl Drop for Ahead {
    fn drop(&mut self) {
        // In a forked child the locks may never come free.
        let Ok(mut heap) = self.stream.state().shared.heap.enter() else { return };
        self.id.expect(&mut heap, 0);
        drop(heap);
        drop(self.order.vector.lock().unpoisoned().take());
    }
}

impl Order {
    /// Maps a piece, and says whether to go on. A failure only means that the vector will map the
    /// memory itself, and report any error then.
    fn step(&self) -> bool {
        let Some((stream, id)) = &*self.vector.lock().unpoisoned() else { return false };
        map_ahead(&mut stream.state().shared.heap.lock(), *id, self.piece).unwrap_or(false)
    }
}

/// Maps up to `piece` more bytes of what the vector expects, as spare, and says whether to go on. It
/// touches no stream, since the program may be capturing on any.
fn map_ahead(heap: &mut HeapGuard<'_>, id: VectorId, piece: usize) -> Result<bool> {
    // A clean-up that is owed may be a wait for a stream.
    id.check_awake(heap).and_then(|()| heap.device.check_owed())?;
    let vector = id.get(heap);
    let (has, more) = (vector.mapped(), vector.due().min(piece));
    if more == 0 {
        return Ok(false);
    }
    // A request that is looking for memory could lose what it has gathered.
    if vector.is_busy || heap.requests > 0 {
        heap.pause();
        return Ok(true);
    }
    id.while_busy(heap, |heap| {
        Vectors::of_mut(heap).filling = Some(id);
        let timeout = Timeout::NoDriverCall;
        Vectors::reclaim(heap, Reclaim::Bytes(more), timeout)?;
        let attempt = Attempt { effort: effort_ahead(heap), timeout, overflow: None };
        id.append(heap, has + more, attempt).map(|()| id.get(heap).due() > 0)
    })
}

/// While much is free, no new memory is mapped ahead. The free memory may only lack a fence, which
/// the vector's own request will record.
fn effort_ahead(heap: &Heap) -> Effort {
    let held = heap.budget.held();
    let free = held.saturating_sub(heap.space.ranges.taken().0);
    let is_much = free > (held / VECTOR_SLACK).max(4 * heap.settings.granule);
    if is_much { Effort::Held } else { Effort::Normal }
}

/// One thread serves all pools, as more would not make the driver faster. Orders are dropped if
/// it could not be started, or was left behind by a fork of the process.
fn enqueue(order: Arc<Order>) {
    static THREAD: OnceLock<Option<(Process, Sender<Arc<Order>>)>> = OnceLock::new();
    let start = || {
        let (sender, orders) = mpsc::channel();
        exit::spawn("vmpool-ahead", move || serve(&orders)).ok()?;
        Some((Process::current(), sender))
    };
    if let Some((born, sender)) = THREAD.get_or_init(start)
        && born.is_current()
    {
        _ = sender.send(order);
    }
}

/// Orders take turns, a step each.
fn serve(orders: &Receiver<Arc<Order>>) {
    for first in orders {
        let mut queue = VecDeque::from([first]);
        for _ in 0..MAX_AHEAD_DELAYS {
            thread::sleep(AHEAD_DELAY);
            let Ok(next) = orders.try_recv() else { break };
            queue.push_back(next);
            queue.extend(orders.try_iter());
        }
        while let Some(order) = queue.pop_front() {
            let is_unfinished = exit::unless_exiting(|| order.step());
            queue.extend(orders.try_iter().chain(is_unfinished.then_some(order)));
        }
    }
}
