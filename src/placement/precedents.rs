//! Remembers the blocks that could not have their first choice of address.
//!
//! A block goes elsewhere because the heap may not grow yet, or because a large chunk in its way is
//! busy. When the step repeats, that reason is gone. If the block then took its first choice, every
//! later one would land differently too, and need new windows and new chunk edges. So it goes where
//! it went before, and a sequence that repeats makes no driver call from its second time on.

use rustc_hash::FxHashMap;

use super::span::Span;
use super::windows::WindowId;

/// Sizes that never repeat would add precedents for ever, so all are forgotten at this many.
const MAX_PRECEDENTS: usize = 1 << 14;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Home(usize),
    Window(WindowId),
}

/// By the first choice. Each is only a hint: the memory may since have gone, or be in use.
#[derive(Default)]
pub struct Precedents {
    places: FxHashMap<Span, Vec<Place>>,
    /// A bit for each key's [`bit`], so that the warm path seldom has to look in the map.
    filter: [u64; 16],
}

#[inline]
fn bit(Span { start, len }: Span) -> (usize, u64) {
    let hash = (start ^ len).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 54;
    (hash / 64, 1 << (hash % 64))
}

impl Precedents {
    /// Oldest first.
    #[inline(always)]
    pub fn of(&self, first_choice: Span) -> &[Place] {
        let (word, mask) = bit(first_choice);
        let places = (self.filter[word] & mask != 0).then(|| self.places.get(&first_choice));
        places.flatten().map_or(&[], Vec::as_slice)
    }

    pub fn note(&mut self, first_choice: Span, place: Place) {
        if self.places.len() == MAX_PRECEDENTS {
            *self = Self::default();
        }
        if place != Place::Home(first_choice.start) && !self.of(first_choice).contains(&place) {
            let (word, mask) = bit(first_choice);
            self.filter[word] |= mask;
            self.places.entry(first_choice).or_default().push(place);
        }
    }
}
