//! The thread that maps a vector's next memory before the vector needs it.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use super::block::Block;
use super::handle::Stream;
use crate::exit;
use crate::fork::Process;
use crate::heap::VectorId;
use crate::sync::Unpoisoned;

/// Vectors often grow together, and the thread would fight them for the heap's lock. So it starts
/// once no order has come for this long, or after that many such pauses.
const LULL: Duration = Duration::from_micros(20);
const MAX_PAUSES: usize = 8;

/// A growable block's standing order. Drop it before the block: that waits for the thread to let go.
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
        let Ok(mut heap) = self.stream.state().shared.enter() else { return };
        let vector = heap.vectors.get(self.id);
        // Overflow that it has given up must go, and would be kept if it expected to grow.
        if len > vector.mapped() && !vector.has_spare_overflow() {
            heap.expect_growth(self.id, len);
            drop(heap);
            enqueue(Arc::clone(&self.order));
        }
    }
}

impl Drop for Ahead {
    fn drop(&mut self) {
        // In a forked child the locks may never come free.
        let Ok(mut heap) = self.stream.state().shared.enter() else { return };
        heap.vectors.expect(self.id, 0);
        drop(heap);
        drop(self.order.vector.lock().unpoisoned().take());
    }
}

impl Order {
    /// Maps a piece, and says whether to go on. A failure only means that the vector will map the
    /// memory itself, and report any error then.
    fn step(&self) -> bool {
        let Some((stream, id)) = &*self.vector.lock().unpoisoned() else { return false };
        stream.state().shared.heap.lock().map_ahead(*id, self.piece).unwrap_or(false)
    }
}

/// One thread serves all pools, as more would not make the driver faster. Orders are dropped if
/// it could not be started, or was left behind by a fork of the process.
fn enqueue(order: Arc<Order>) {
    static THREAD: OnceLock<Option<(Process, Sender<Arc<Order>>)>> = OnceLock::new();
    let start = || {
        let (sender, orders) = mpsc::channel();
        exit::watch();
        let thread = thread::Builder::new().name("vmpool-ahead".into());
        thread.spawn(move || serve(&orders)).ok()?;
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
        for _ in 0..MAX_PAUSES {
            thread::sleep(LULL);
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
