//! The size classes: multiples of 256 bytes up to 2 KiB, then eight steps to each doubling.

const STEP: usize = 256;
const STEP_BITS: u32 = 3;

/// The largest block that has a class.
pub const MAX_SMALL: usize = 256 << 10;

pub const CLASSES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(pub(super) u8);

impl Class {
    /// The smallest class that holds `bytes`, which is from 1 to [`MAX_SMALL`].
    #[inline]
    pub fn of(bytes: usize) -> Self {
        let steps = (bytes - 1) / STEP;
        let shift = (steps | 1 << STEP_BITS).ilog2() - STEP_BITS;
        Self(((shift << STEP_BITS) as usize + (steps >> shift)) as u8)
    }

    #[inline]
    pub fn size(self) -> usize {
        let shift = (self.index() >> STEP_BITS).saturating_sub(1);
        ((self.index() - (shift << STEP_BITS) + 1) * STEP) << shift
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_gets_the_smallest_class_and_wastes_at_most_an_eighth() {
        for bytes in 1..=MAX_SMALL {
            let (class, rounded) = (Class::of(bytes), bytes.next_multiple_of(STEP));
            assert!((rounded..=rounded + rounded / 8).contains(&class.size()), "{bytes}");
            assert!(class.0 == 0 || Class(class.0 - 1).size() < bytes, "{bytes}");
        }
        assert_eq!(Class::of(MAX_SMALL).index(), CLASSES - 1);
    }
}
