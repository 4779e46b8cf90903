//! Finds out whether anybody but a pool is using its card: other code in this process, or another
//! process. The C interface asks before it puts off a trim.

mod allocations;
mod nvml;
mod processes;

use std::sync::Arc;

use self::allocations::Allocations;
use self::processes::Processes;
use crate::driver::Device;
use crate::driver::cuda::Cuda;
use crate::pool::Pool;

/// Who else was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Neighbour {
    /// Other code in this process has allocated from the driver since the last look.
    Library,
    /// Another process is on the card, or there is no way to rule a neighbour out.
    Process,
}

/// Watches one pool's card.
pub struct Neighbours {
    device: Arc<Device>,
    processes: Processes,
    /// Made once the process is first seen to have the card to itself.
    allocations: Option<Allocations>,
}

impl Neighbours {
    /// It makes no driver call yet.
    pub fn of(pool: &Pool) -> Self {
        let device = Arc::clone(&pool.shared().device);
        Self { device, processes: Processes::default(), allocations: None }
    }

    /// It usually takes microseconds, waits for no stream, harms no capture and needs none of the
    /// card's memory. A host card has no neighbours.
    pub fn look(&mut self) -> Option<Neighbour> {
        let cuda = self.device.backend().downcast::<Cuda>()?;
        if !self.processes.is_alone(&self.device, &cuda.context) {
            return Some(Neighbour::Process);
        }
        if self.allocations.is_none() {
            self.allocations = Allocations::new(&self.device).ok();
        }
        match self.allocations.as_mut().map(|it| it.any_new(cuda)) {
            Some(Ok(any)) => any.then_some(Neighbour::Library),
            _ => Some(Neighbour::Process),
        }
    }
}
