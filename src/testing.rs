//! For tests that have no GPU, or that need a driver to misbehave.
//!
//! A [`HostCard`] stands in for a GPU. Its addresses, mappings and contents are real, and it
//! refuses what the driver refuses, but it runs no kernels and its timings say nothing of a GPU's.
//!
//! ```
//! use vmpool::{Pool, testing::HostCard};
//!
//! let card = HostCard::new(80 << 30);
//! let pool = Pool::builder().host(card.clone()).build()?;
//! let gate = card.block(pool.stream())?;
//! let buffer = pool.stream().alloc_from(&[1_u32, 2, 3])?;
//! assert!(gate.is_closed(), "allocating and uploading do not wait");
//! assert_eq!(buffer.to_vec()?, [1, 2, 3]);
//! # Ok::<(), vmpool::Error>(())
//! ```

use std::fmt;

use crate::alloc::Stream;
pub use crate::driver::Probe;
pub use crate::driver::host::HostCard;
use crate::driver::host::{GateId, Machine, Task};
use crate::driver::{Backend, Outcome, StreamHandle};
use crate::error::{Error, Result};
use crate::pool::Pool;

impl HostCard {
    /// Holds back all work queued on `stream` from now on, as a long kernel would.
    pub fn block(&self, stream: &Stream) -> Result<Gate> {
        let id =
            checked(self.0.on(self.handle(stream)?, |work, id, space| work.close_gate(id, space)))?;
        Ok(Gate { card: self.clone(), id })
    }

    /// Starts recording the work queued on `stream` into a graph, and no longer runs it.
    pub fn begin_capture(&self, stream: &Stream) -> Result<()> {
        stream.as_raw();
        checked(self.0.on(self.handle(stream)?, |work, id, _| work.begin_capture(id)))
    }

    /// Ends the capture. It fails if anything has ruined it.
    pub fn end_capture(&self, stream: &Stream) -> Result<HostGraph> {
        let tasks = checked(self.0.on(self.handle(stream)?, |work, id, _| work.end_capture(id)))?;
        Ok(HostGraph { card: self.clone(), tasks })
    }

    fn handle(&self, stream: &Stream) -> Result<StreamHandle> {
        let raw = &stream.state().raw;
        if raw.device.backend().machine() != self.0.machine() {
            return Err(Error::invalid("the stream does not belong to this host card"));
        }
        Ok(raw.handle())
    }
}

fn checked<T>(outcome: Outcome<T>) -> Result<T> {
    outcome.map_err(|code| Error::invalid(format_args!("the host card answered {code}")))
}

/// Holds a stream's work back until it is dropped, or until the host waits for that work.
#[must_use = "the gate opens when this is dropped"]
#[derive(Debug)]
pub struct Gate {
    card: HostCard,
    id: GateId,
}

impl Gate {
    /// Whether it still holds, which proves that nothing has waited for the stream.
    pub fn is_closed(&self) -> bool {
        self.card.0.lock().work.is_closed(self.id)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let Machine { work, space, .. } = &mut *self.card.0.lock();
        work.open_gate(self.id, space);
    }
}

/// The copies and fills of a capture on a [`HostCard`].
pub struct HostGraph {
    card: HostCard,
    tasks: Vec<Task>,
}

impl HostGraph {
    /// Queues the captured work on `stream`, at the addresses that it was captured with.
    ///
    /// # Safety
    /// The CPU must hold no slice of memory at those addresses until the work is done.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        checked(self.card.0.on(self.card.handle(stream)?, |work, id, space| {
            self.tasks.iter().try_for_each(|task| work.submit(id, task.clone(), space))
        }))
    }
}

/// Checks the pool's records against each other, and names the first rule that is broken.
pub fn check_invariants(pool: &Pool) -> Result<(), &'static str> {
    pool.check()
}

impl fmt::Debug for HostGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostGraph").field("tasks", &self.tasks.len()).finish_non_exhaustive()
    }
}
