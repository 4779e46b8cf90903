//! Allocation traces: checked once when read, then replayed with no look-ups.

mod builder;
mod lines;
mod reader;
mod rmm;
#[cfg(test)]
mod tests;
mod text;
mod torch;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use builder::Builder;
use reader::Reader;
pub use torch::Torch;

use crate::error::{Error, Result};
use crate::{input, output};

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
    /// The first operation after which `peak_live` bytes are live.
    pub peak_op: usize,
    /// The slots of the blocks that are never freed, oldest first.
    pub survivors: Vec<u32>,
    /// Frees left out because an RMM log began after their blocks were allocated.
    pub unmatched_frees: u64,
    /// The last line, if it was left out because the file stops in the middle of it.
    pub cut_line: Option<u64>,
    /// Set if the file is a snapshot or a profiler trace.
    pub torch: Option<Torch>,
    /// What else the user should know of how the file was read.
    pub notes: Vec<String>,
}

impl Trace {
    /// Reads a trace of any format, plain or gzipped, whatever the file is called, and prints its
    /// notes. `device` picks one of the devices in a file of PyTorch's.
    pub fn open(path: &Path, device: Option<u64>) -> Result<Self> {
        let file = File::open(path).map_err(|why| Error::in_file(path, why))?;
        let trace = Self::load(path, &file, file.metadata().map_or(0, |it| it.len()), device)?;
        let name = &trace.name;
        if let count @ 1.. = trace.unmatched_frees {
            output::note(format_args!(
                "note: {name}: left out frees of blocks allocated before the log began: {count}"
            ));
        }
        if let Some(line) = trace.cut_line {
            output::note(format_args!(
                "note: {name}:{line}: left out this line, which is cut short"
            ));
        }
        trace.notes.iter().for_each(|note| output::note(format_args!("note: {name}: {note}")));
        Ok(trace)
    }

    /// Reads from `input`, which errors call `path`.
    pub fn read(path: &Path, input: impl Read) -> Result<Self> {
        Self::load(path, input, 0, None)
    }

    /// The input is known to have `least_bytes`, so that too large a file is refused unread.
    fn load(path: &Path, input: impl Read, least_bytes: u64, device: Option<u64>) -> Result<Self> {
        let decoded = input::unpack(input).and_then(input::decode_any);
        let mut trace = match decoded.map_err(|why| Error::in_file(path, why))? {
            (None, text) => Reader::new(path, text).read()?,
            (Some(format), input) => torch::read(format, input, least_bytes, device)
                .map_err(|why| Error::in_file(path, why))?,
        };
        if trace.slots == 0 {
            return Err(Error::in_file(path, "holds no allocations"));
        }
        if device.is_some() && trace.torch.is_none() {
            trace.notes.push("this format has no devices, so `--trace-device` does nothing".into());
        }
        Ok(Self { name: path.display().to_string(), ..trace })
    }

    /// `line 7` or `event 7` for the operation at `index`.
    pub fn place(&self, index: usize) -> String {
        match self.torch {
            Some(_) => torch::place(self.lines[index]),
            None => format!("line {}", self.lines[index]),
        }
    }

    /// `FILE:LINE` or `FILE: event 7` for the operation at `index`.
    pub fn locate(&self, index: usize) -> String {
        match self.torch {
            Some(_) => format!("{}: {}", self.name, self.place(index)),
            None => format!("{}:{}", self.name, self.lines[index]),
        }
    }
}
