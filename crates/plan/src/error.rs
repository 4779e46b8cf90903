//! Why a plan could not be made, or why a set of offsets is not a valid one.

use crate::input::{BufferId, MAX_GRAPH_LEN, TaskId};

/// What can go wrong in describing, solving or checking a plan.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// A lifetime holds no step.
    #[error(
        "the lifetime [{lower}, {upper}) is empty: upper is the first step after the last use, \
         so it must be above lower"
    )]
    EmptyLifetime {
        /// The first step.
        lower: u64,
        /// The step after the last.
        upper: u64,
    },
    /// An alignment is zero.
    #[error("an alignment must be at least 1")]
    ZeroAlignment,
    /// The sizes and alignments of all buffers add up to more than 2^62 bytes.
    #[error("the sizes and alignments add up to more than 2^62 bytes")]
    TooManyBytes,
    /// A task graph is full.
    #[error("a task graph holds at most {MAX_GRAPH_LEN} tasks and {MAX_GRAPH_LEN} buffers")]
    GraphFull,
    /// The id is not one of this plan's buffers.
    #[error("{0} is not part of this plan")]
    UnknownBuffer(BufferId),
    /// The id is not one of this graph's tasks.
    #[error("{0} is not part of this graph")]
    UnknownTask(TaskId),
    /// A buffer of a task graph has no lifetime.
    #[error("no task uses {0}")]
    UnusedBuffer(BufferId),
    /// The checker was not given one offset for each buffer.
    #[error("{offsets} offsets were given for {buffers} buffers")]
    OffsetCount {
        /// How many offsets there are.
        offsets: usize,
        /// How many buffers there are.
        buffers: usize,
    },
    /// A buffer's offset breaks its alignment, or puts its end beyond `u64::MAX`.
    #[error("{0} is misaligned, or ends beyond the last address")]
    BadOffset(BufferId),
    /// Two buffers that are, or may be, in use at once share bytes.
    #[error("{0} and {1} share bytes, so they cannot be in use at once")]
    Overlap(BufferId, BufferId),
}
