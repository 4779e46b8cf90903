//! Asks the other pools that share a card for their cache.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::message::{MAX_WORDS, Order, read_reply};
use crate::driver::Device;
use crate::error::{Error, ErrorKind};
use crate::heap::{Heap, HeapGuard};
use crate::ipc::{Errand, Sign};
use crate::sync::Unpoisoned;
use crate::tuning::{CONTROL_POLL, NEIGHBOUR_TIMEOUT, PAGE_TABLES};

pub(super) struct Sharing {
    own: Sign,
    /// The neighbours that have not replied in time. None is asked again until it has stirred, so a
    /// stopped one costs one wait in all.
    silent: Mutex<Vec<(Sign, Errand)>>,
}

impl Sharing {
    pub fn new(own: Sign) -> Self {
        Self { own, silent: Mutex::default() }
    }

    /// Says whether a request for `len` bytes, which `error` has refused, is worth another try. It
    /// unlocks the heap meanwhile, so that neighbours who ask at the same moment are served.
    pub fn make_room(&self, heap: &mut HeapGuard<'_>, error: &Error, len: usize) -> bool {
        if !could_help(heap, error, len) {
            return false;
        }
        let (device, room) = (Arc::clone(&heap.device), heap.budget.room());
        let enough = len.saturating_add(heap.settings.headroom).saturating_add(PAGE_TABLES);
        let has_given = heap.unlocked(|| self.ask(&device, enough));
        // A neighbour may also have ended, or have just given its cache to a third.
        heap.budget.look_at_card().is_ok() && (has_given || heap.budget.room() > room.min(len))
    }

    /// Returns once all have replied, or the card has `enough` free, or its free memory has long
    /// stopped growing. Says whether any memory came free.
    fn ask(&self, device: &Device, enough: usize) -> bool {
        let free = || device.memory_info().map_or(0, |card| card.free);
        let mut most_free = free();
        // The driver may refuse what it calls free.
        let enough = enough.max(most_free + device.backend().granule());
        let mut asked = self.tell_all(Order::Spare(enough - most_free));
        let (mut has_given, mut deadline) = (false, Instant::now() + NEIGHBOUR_TIMEOUT);
        while !asked.is_empty() && most_free < enough {
            if Instant::now() >= deadline {
                asked.iter().for_each(|(_, errand)| errand.withdraw());
                self.silent.lock().unpoisoned().append(&mut asked);
                break;
            }
            Errand::wait_for_any(asked.iter().map(|it| &it.1), Instant::now() + CONTROL_POLL);
            let over = asked.extract_if(.., |(_, errand)| errand.is_over());
            over.for_each(|(_, errand)| has_given |= released_by(&errand) > Some(0));
            // A large cache takes seconds to release.
            let now_free = free();
            if now_free > most_free {
                (most_free, deadline) = (now_free, Instant::now() + NEIGHBOUR_TIMEOUT);
            }
        }
        // Another asker may take it first, while the giver still releases more.
        has_given || most_free >= enough
    }

    /// Passes over those that are silent, or cannot be reached.
    fn tell_all(&self, order: Order) -> Vec<(Sign, Errand)> {
        let mut signs = Sign::all().unwrap_or_default();
        signs.retain(|&it| it.shares && it.card == self.own.card && it != self.own);
        let mut silent = self.silent.lock().unpoisoned();
        silent.retain(|(sign, errand)| !errand.is_over() && signs.remove(sign));
        drop(silent);
        let tell = |sign: Sign| {
            let errand = Errand::to(&sign).ok()?;
            errand.send(&sign, &order.write()).ok().map(|()| (sign, errand))
        };
        signs.into_iter().filter_map(tell).collect()
    }
}

/// Whether the card is what lacks room, and the request could use more of it.
fn could_help(heap: &Heap, error: &Error, len: usize) -> bool {
    let fits_card = heap.surely_on_card().saturating_add(len) <= heap.budget.capacity();
    error.kind() == ErrorKind::CardFull && (fits_card || error.can_overflow())
}

fn released_by(errand: &Errand) -> Option<usize> {
    let reply = errand.reply(MAX_WORDS, Instant::now()).ok()?;
    Some(read_reply(&reply)?.ok()?.released)
}
