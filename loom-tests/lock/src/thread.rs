//! Names loom's threads, which all run on one real thread.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// No two threads have the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Thread(loom::thread::ThreadId);

impl Thread {
    /// The calling thread.
    pub fn current() -> Self {
        Self(loom::thread::current().id())
    }

    /// A number of its own. Loom shows only a hash of its threads' numbers.
    pub fn number(self) -> usize {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self.0) as usize
    }
}
