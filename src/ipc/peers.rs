//! The other devices that can reach the pool's memory, imports included.

use std::sync::Mutex;
use std::thread;

use super::imports::Imports;
use crate::driver::{Call, Device};
use crate::error::{Error, ErrorKind, Result};
use crate::heap::HeapLock;
use crate::sync::Unpoisoned;

#[derive(Default)]
pub(crate) struct Peers {
    /// Those that all memory is open to.
    open: Mutex<Vec<u32>>,
    /// Held while a peer or an import is added, so that neither misses the other.
    pub adding: Mutex<()>,
}

impl Peers {
    pub fn list(&self) -> Vec<u32> {
        self.open.lock().unpoisoned().clone()
    }

    /// Whether `user` can reach the memory of a pool on `device`.
    pub fn can_reach(&self, device: &Device, user: u32) -> bool {
        user == device.backend().ordinal() || self.open.lock().unpoisoned().contains(&user)
    }

    /// Opens all memory, now and later, to another device.
    pub fn add(&self, heap: &HeapLock, peer: u32) -> Result<()> {
        heap.born.check()?;
        let _turn = self.adding.lock().unpoisoned();
        let mut heap = heap.lock();
        if self.can_reach(&heap.device, peer) {
            return Ok(());
        }
        if !heap.device.call(Call::CanAccessPeer, |backend| backend.can_be_reached_by(peer))? {
            let message = format!("device {peer} has no path to this device's memory");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let peers = [self.list(), vec![peer]].concat();
        let imports = heap.features.get::<Imports>().live();
        heap.unlocked(|| imports.into_iter().try_for_each(|import| import.open_to(&peers)))?;
        heap.pages.peers.push(peer);
        // A batch of mappings that is under way knows nothing of the peer.
        heap.wait_for_jobs(|heap| heap.jobs > heap.waits);
        let mut done_up_to = 0;
        while let Some(end) =
            heap.pages.open_next(done_up_to).inspect_err(|_| _ = heap.pages.peers.pop())?
        {
            done_up_to = end;
            heap.unlocked(thread::yield_now);
        }
        *self.open.lock().unpoisoned() = peers;
        Ok(())
    }
}
