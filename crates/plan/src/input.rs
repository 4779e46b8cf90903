//! The buffers and tasks of a problem, as the solver and the checker both read them.

use std::fmt;

/// The most tasks, and the most buffers, in a graph.
pub(super) const MAX_GRAPH_LEN: usize = 1 << 14;

/// Names a buffer of one [`Lifetimes`](crate::Lifetimes) or [`TaskGraph`](crate::TaskGraph), and
/// of the plans made from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BufferId(pub(super) usize);

impl BufferId {
    /// How many buffers were added before this one: its place in
    /// [`Plan::offsets`](crate::Plan::offsets).
    pub fn index(self) -> usize {
        self.0
    }
}

impl fmt::Display for BufferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "buffer {}", self.0)
    }
}

/// Names a task of one [`TaskGraph`](crate::TaskGraph).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub(super) usize);

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "task {}", self.0)
    }
}

/// What a buffer asks of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shape {
    /// How many there are.
    pub size: u64,
    /// What its offset is a multiple of.
    pub alignment: u64,
}

/// One task. Both lists hold indices, and `after` only those of earlier tasks.
#[derive(Clone, Debug)]
pub(super) struct Task {
    pub after: Vec<usize>,
    pub uses: Vec<usize>,
}
