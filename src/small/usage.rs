//! Counters of the small blocks in use.

use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::Relaxed;

use super::size::Class;

/// The bytes asked for, and their classes' bytes. A block may come off one stack and go back on
/// another, so only the sum over a stream's stacks means anything, and each may wrap.
#[derive(Default)]
pub(super) struct Usage([AtomicIsize; 2]);

#[derive(Clone, Copy)]
pub(super) struct Change([isize; 2]);

impl Change {
    pub const NONE: Self = Self([0; 2]);

    #[inline]
    pub fn taken(class: Class, bytes: usize) -> Self {
        Self([bytes as isize, class.size() as isize])
    }

    #[inline]
    pub fn freed(class: Class, bytes: usize) -> Self {
        Self::taken(class, bytes).undone()
    }

    #[inline]
    pub fn undone(self) -> Self {
        Self([-self.0[0], -self.0[1]])
    }
}

impl Usage {
    #[inline]
    pub fn add(&self, change: Change) {
        for (counter, by) in self.0.iter().zip(change.0) {
            counter.fetch_add(by, Relaxed);
        }
    }

    /// For counters that no other thread changes.
    #[inline]
    pub fn add_alone(&self, change: Change) {
        for (counter, by) in self.0.iter().zip(change.0) {
            counter.store(counter.load(Relaxed).wrapping_add(by), Relaxed);
        }
    }

    /// It is exact only while no thread takes or frees a block.
    pub fn sum<'a>(all: impl Iterator<Item = &'a Self>) -> [usize; 2] {
        let add = |sum: [isize; 2], usage: &Self| {
            [0, 1].map(|index| sum[index].wrapping_add(usage.0[index].load(Relaxed)))
        };
        all.fold([0; 2], add).map(|sum| sum.max(0) as usize)
    }
}
