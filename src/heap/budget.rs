//! How much more the pool may hold, under its limit and on the card.

use std::sync::Arc;

use super::settings::Settings;
use crate::driver::{Device, MemoryKind};
use crate::error::{Error, ErrorKind, Result};
use crate::span::MAX_LEN;
use crate::tuning::{
    LIBRARY_ROOM, LIBRARY_SHARE, MAX_UNCHECKED_GROWTH, PAGE_TABLES, UNCHECKED_GROWTH_SHARE,
};

pub(crate) struct Budget {
    device: Arc<Device>,
    settings: Settings,
    /// Set aside for chunks that threads are creating with the heap unlocked. What they have created
    /// so far counts twice, which errs on the safe side.
    pub(super) promised: usize,
    /// How many requests may have the room that a pool with overflow leaves to libraries.
    pub(super) desperate: usize,
    card_size: usize,
    /// The most that the pool could hold, when the card was last asked.
    ceiling: usize,
    /// The same with no headroom.
    reach: usize,
    /// Ask again before holding more than this, since other processes come and go.
    trusted_up_to: usize,
}

impl Budget {
    pub fn new(device: &Arc<Device>, settings: Settings) -> Result<Self> {
        let (promised, desperate, card_size, ceiling, reach, trusted_up_to) = Default::default();
        let device = Arc::clone(device);
        let mut budget = Self {
            device,
            settings,
            promised,
            desperate,
            card_size,
            ceiling,
            reach,
            trusted_up_to,
        };
        budget.look_at_card().map(|()| budget)
    }

    /// The most that the pool could ever hold.
    pub fn capacity(&self) -> usize {
        self.settings.limit.min(self.card_size).min(MAX_LEN / 2)
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.settings.limit = limit;
    }

    /// What is held, or is about to be.
    pub fn held(&self) -> usize {
        self.device.held() + self.promised
    }

    pub fn room(&self) -> usize {
        self.settings.limit.min(self.ceiling).saturating_sub(self.held())
    }

    /// Whether the pool could hold as much again.
    pub fn has_plenty(&self) -> bool {
        self.held() <= self.room()
    }

    pub fn look_at_card(&mut self) -> Result<()> {
        let (info, held) = (self.device.memory_info()?, self.device.held());
        (self.card_size, self.reach) = (info.total, held + info.free);
        let leaves_room = self.settings.leaves_room_for_libraries() && self.desperate == 0;
        let headroom = if leaves_room { self.library_room() } else { self.settings.headroom };
        let room = info.free.saturating_sub(headroom);
        let is_shared = headroom > 0 || self.settings.kind == MemoryKind::Managed;
        let trust =
            if is_shared { 0 } else { (room / UNCHECKED_GROWTH_SHARE).min(MAX_UNCHECKED_GROWTH) };
        (self.ceiling, self.trusted_up_to) = (held + room, held + trust);
        Ok(())
    }

    /// How much more must be free for other libraries to start, by the last look at the card.
    pub fn lack_for_libraries(&self) -> usize {
        (self.held() + self.library_room()).saturating_sub(self.reach)
    }

    /// Fails unless both the limit and the card allow `len` more bytes.
    pub fn check_room(&mut self, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // A release that is still owed counts as held.
        self.device.retry_owed()?;
        if self.held().saturating_add(len) > self.settings.limit {
            return Err(self.shortage(true));
        }
        if self.held().saturating_add(len) > self.trusted_up_to {
            self.look_at_card()?;
        }
        if len <= self.room() { Ok(()) } else { Err(self.shortage(false)) }
    }

    /// Fails if `len` more bytes could not fit even with everything but `live` given back.
    pub fn check_could_ever_fit(&mut self, live: usize, len: usize) -> Result<()> {
        let needed = live.saturating_add(len);
        if needed > self.capacity() {
            return Err(self.shortage(self.settings.limit <= self.card_size));
        }
        let most = |budget: &Self| budget.ceiling.saturating_add(budget.promised + PAGE_TABLES);
        if needed > most(self) {
            self.look_at_card()?;
        }
        if needed <= most(self) { Ok(()) } else { Err(self.shortage(false)) }
    }

    /// The error for a request that found no room, and no other reason.
    pub fn no_room(&self) -> Error {
        self.shortage(self.settings.limit <= self.ceiling)
    }

    /// Never most of what the pool could have.
    fn library_room(&self) -> usize {
        LIBRARY_ROOM.min(self.card_size / LIBRARY_SHARE).min(self.reach / 2)
    }

    fn shortage(&self, is_limit: bool) -> Error {
        match is_limit {
            true => Error::out_of_memory(ErrorKind::Limit, self.settings.limit),
            false => {
                Error::out_of_memory(ErrorKind::CardFull, self.ceiling.saturating_sub(self.held()))
            }
        }
    }
}
