//! The pools that take orders, and the threads on which they carry those out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread;

use super::sign::Key;
use super::socket::Socket;
use crate::sync::Unpoisoned;

pub(super) static SERVICES: Mutex<BTreeMap<Key, Arc<dyn Service>>> = Mutex::new(BTreeMap::new());

/// What stands behind a sign.
pub(crate) trait Service: Send + Sync {
    /// Carries out an order, and may take its time. `is_wanted` says whether the caller still waits.
    /// With no reply, the caller is hung up on.
    fn serve(&self, order: &[u64], is_wanted: &dyn Fn() -> bool) -> Option<Vec<u64>>;
}

/// Replies on a thread of its own, so that the listener waits for no pool, and then hangs up.
pub(super) fn reply(caller: Socket, key: Key, order: Vec<u64>) {
    let Some(service) = SERVICES.lock().unpoisoned().get(&key).cloned() else { return };
    let serve = move || {
        // A caller says nothing after its order, so all that can come is the end.
        if let Some(reply) = service.serve(&order, &|| !caller.is_readable()) {
            // If this fails, the caller has gone.
            _ = caller.send(&reply, &[]);
        }
    };
    // It inherits the listener's mask of signals.
    _ = thread::Builder::new().name("vmpool-control".into()).spawn(serve);
}
