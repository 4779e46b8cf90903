//! Remembers the blocks that could not have their first choice of address.
//!
//! A block goes elsewhere because the heap may not grow yet, or because a large chunk is in its
//! way. When the iteration repeats, that reason is gone. If the block then took its first choice, every
//! later one would land differently too, and need new windows and new chunk edges. So it goes where
//! it went before, and a sequence that repeats makes no driver call from its second time on.

use rustc_hash::FxHashMap;

use super::windows::WindowId;
use crate::span::Span;
use crate::tuning::MAX_HINTS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Primary(usize),
    Window(WindowId),
}

/// A point in a stream's work, as far as the pool can tell.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct HintKey {
    /// Where the block would go if memory were endless and every chunk a granule.
    pub first_choice: Span,
    /// The stream's bytes in use, which tell apart blocks that have the same first choice. Slabs do
    /// not count, since they stay when an iteration ends.
    pub in_use: usize,
}

/// Each is only a hint: the memory may since have gone, or be in use.
#[derive(Default)]
pub struct Hints {
    places: FxHashMap<HintKey, Vec<Place>>,
    /// The [`bit`] of each first choice, so that the warm path seldom has to look in the map.
    filter: [u64; 16],
}

#[inline]
fn bit(Span { start, len }: Span) -> (usize, u64) {
    let hash = (start ^ len).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 54;
    (hash / 64, 1 << (hash % 64))
}

impl Hints {
    /// False for most first choices that have none.
    #[inline(always)]
    pub fn may_have(&self, first_choice: Span) -> bool {
        let (word, mask) = bit(first_choice);
        self.filter[word] & mask != 0
    }

    /// Oldest first.
    pub fn of(&self, key: HintKey) -> &[Place] {
        self.places.get(&key).map_or(&[], Vec::as_slice)
    }

    /// Says whether this is a new hint.
    pub fn note(&mut self, key: HintKey, place: Place) -> bool {
        if place == Place::Primary(key.first_choice.start) || self.of(key).contains(&place) {
            return false;
        }
        if self.places.len() == MAX_HINTS {
            *self = Self::default();
        }
        let (word, mask) = bit(key.first_choice);
        self.filter[word] |= mask;
        self.places.entry(key).or_default().push(place);
        true
    }
}
