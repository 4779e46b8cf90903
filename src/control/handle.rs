//! What a pool has if other processes may reach it.

use std::sync::Arc;

use super::limit::Limit;
use super::served::{Gate, Served};
use super::sharing::Sharing;
use crate::driver::Call;
use crate::error::{Error, Result};
use crate::fork::Process;
use crate::heap::{HeapGuard, HeapLock};
use crate::ipc::Posting;
use crate::tuning::NEIGHBOUR_ROUNDS;

/// Once it is dropped, no order touches the pool or keeps it alive.
pub(crate) struct Control {
    served: Arc<Served>,
    sharing: Option<Sharing>,
    born: Process,
    _posting: Posting,
}

impl Control {
    pub fn new(heap: &Arc<HeapLock>, limit: &Arc<Limit>, shares: bool, gate: Gate) -> Result<Self> {
        let device = Arc::clone(&heap.lock().device);
        let card = device.call(Call::CardId, |backend| backend.card_id())?;
        let served = Arc::new(Served::new(heap, limit, gate));
        let posting = Posting::new(card, shares, served.clone())?;
        let sharing = shares.then(|| Sharing::new(posting.sign));
        Ok(Self { served, sharing, born: heap.born, _posting: posting })
    }

    /// If the pool shares, asks its neighbours for the `len` bytes that `error` has refused, and says
    /// whether to try again. `rounds` counts how often it has said so for this request.
    pub fn ask_neighbours(
        &self,
        heap: &mut HeapGuard<'_>,
        error: &Error,
        len: usize,
        rounds: &mut usize,
    ) -> bool {
        let sharing = self.sharing.as_ref().filter(|_| *rounds < NEIGHBOUR_ROUNDS);
        let has_helped = sharing.is_some_and(|it| it.make_room(heap, error, len));
        *rounds += usize::from(has_helped);
        has_helped
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // In a forked child, the lock may never come free.
        if self.born.is_current() {
            self.served.close();
        }
    }
}
