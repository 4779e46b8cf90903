//! A trace in memory, whichever format it came from.

use super::recorded::Torch;

/// One step of a trace. A slot is an index that no two live blocks share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Allocates a block.
    Alloc {
        /// Where the block is kept until its free.
        slot: u32,
        /// The stream's index.
        stream: u16,
        /// The block's size.
        bytes: u64,
    },
    /// Says that another stream uses a block too, so that its free waits for that stream.
    Use {
        /// Where the block is kept.
        slot: u32,
        /// The other stream's index.
        stream: u16,
    },
    /// Frees a block on the stream that allocated it.
    Free {
        /// Where the block was kept.
        slot: u32,
    },
    /// Gives the allocator's free memory back to the driver.
    Trim,
}

/// A sequence of operations in which every free matches an earlier allocation.
#[derive(Debug, Default)]
pub struct Trace {
    /// The file's path, or the scenario's name.
    pub name: String,
    /// In the order in which they are played.
    pub ops: Vec<Op>,
    /// The line that each operation came from, or its event's number in a file of PyTorch's.
    pub lines: Vec<u64>,
    /// Every slot is below this.
    pub slots: usize,
    /// Every stream is below this.
    pub streams: usize,
    /// The most bytes that are live at once.
    pub peak_live: u64,
    /// The slots of the blocks that are never freed, oldest first.
    pub survivors: Vec<u32>,
    /// Empty unless the file is a snapshot or a profiler trace.
    pub torch: Torch,
    /// What the user should know of how the file was read.
    pub notes: Vec<String>,
}

impl Trace {
    /// `bytes` as a multiple of the peak of live bytes.
    pub fn over_live(&self, bytes: u64) -> f64 {
        bytes as f64 / self.peak_live.max(1) as f64
    }

    /// `line 7` or `event 7` for the operation at `index`.
    pub fn place(&self, index: usize) -> String {
        match self.torch.device {
            Some(_) => event_name(self.lines[index]),
            None => format!("line {}", self.lines[index]),
        }
    }

    /// `FILE:LINE` or `FILE: event 7` for the operation at `index`.
    pub fn locate(&self, index: usize) -> String {
        match self.torch.device {
            Some(_) => format!("{}: {}", self.name, self.place(index)),
            None => format!("{}:{}", self.name, self.lines[index]),
        }
    }
}

/// What messages call the event with this number in a file of PyTorch's.
pub fn event_name(number: u64) -> String {
    if number == 0 { "the start".to_owned() } else { format!("event {number}") }
}
