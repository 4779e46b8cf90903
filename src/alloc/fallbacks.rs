//! Lets a request do without the callbacks or overflow, for the rest of a scope on its thread.

use std::cell::Cell;

/// What this thread's requests may fall back on before they fail.
#[derive(Clone, Copy)]
struct Allowed {
    callbacks: bool,
    overflow: bool,
    /// The room that is left to libraries. Only a request that will not be made again has it.
    whole_card: bool,
}

thread_local! {
    static ALLOWED: Cell<Allowed> = const { Cell::new(Allowed { callbacks: true, overflow: true, whole_card: true }) };
}

/// While it lives, this thread's requests have fewer things to fall back on.
pub(crate) struct Fallbacks {
    before: Allowed,
}

impl Fallbacks {
    /// For a request that can be tried again with a smaller size, or is made under a lock.
    pub fn none() -> Self {
        Self::restrict(Allowed { callbacks: false, overflow: false, whole_card: false })
    }

    /// For a request that must not come back to the callbacks, or go to the host.
    pub fn card_only() -> Self {
        Self::restrict(Allowed { callbacks: false, overflow: false, whole_card: true })
    }

    /// For a request whose callbacks have had their turn.
    pub fn overflow_only() -> Self {
        Self::restrict(Allowed { callbacks: false, ..ALLOWED.get() })
    }

    /// For a request that would move memory off the card.
    pub fn callbacks_only() -> Self {
        Self::restrict(Allowed { overflow: false, ..ALLOWED.get() })
    }

    pub fn allow_callbacks() -> bool {
        ALLOWED.get().callbacks
    }

    pub fn allow_overflow() -> bool {
        ALLOWED.get().overflow
    }

    pub fn allow_whole_card() -> bool {
        ALLOWED.get().whole_card
    }

    fn restrict(allowed: Allowed) -> Self {
        Self { before: ALLOWED.replace(allowed) }
    }
}

impl Drop for Fallbacks {
    fn drop(&mut self) {
        ALLOWED.set(self.before);
    }
}
