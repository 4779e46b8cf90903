//! The size classes: multiples of 256 bytes up to 2 KiB, then eight steps to each doubling.

const STEP: usize = 256;
const STEP_BITS: u32 = 3;

/// The largest block that has a class.
pub const MAX_SMALL: usize = 256 << 10;

pub const CLASSES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(u8);

/// Each class's size. Tables cost the warm path far fewer instructions than the arithmetic would.
const SIZES: [u32; CLASSES] = {
    let (mut sizes, mut class) = ([0; CLASSES], 0);
    while class < CLASSES {
        let shift = (class >> STEP_BITS).saturating_sub(1);
        sizes[class] = (((class - (shift << STEP_BITS) + 1) * STEP) << shift) as u32;
        class += 1;
    }
    sizes
};

/// The class for each number of steps, less one.
static BY_STEPS: [u8; MAX_SMALL / STEP] = {
    let (mut classes, mut steps, mut class) = ([0; MAX_SMALL / STEP], 0, 0);
    while steps < classes.len() {
        class += (steps * STEP >= SIZES[class as usize] as usize) as u8;
        classes[steps] = class;
        steps += 1;
    }
    classes
};

impl Class {
    /// The smallest class that holds `bytes`, which is from 1 to [`MAX_SMALL`].
    #[inline]
    pub fn of(bytes: usize) -> Self {
        Self(BY_STEPS[(bytes - 1) % MAX_SMALL / STEP])
    }

    #[inline]
    pub fn size(self) -> usize {
        SIZES[self.index()] as usize
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        usize::from(self.0) % CLASSES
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
