//! Allocation traces: checked once when read, then replayed with no look-ups.

mod builder;
mod lines;
mod rmm;
#[cfg(test)]
mod tests;
mod text;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use builder::Builder;
use lines::Lines;

use crate::error::{Error, Result};
use crate::output;

/// One step of a trace. A slot is an index that no two live blocks share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Alloc { slot: u32, stream: u16, bytes: u64 },
    Free { slot: u32 },
}

/// A sequence of operations in which every free matches an earlier allocation.
#[derive(Debug, Default)]
pub struct Trace {
    /// The file's path, or the scenario's name.
    pub name: String,
    pub ops: Vec<Op>,
    /// The line that each operation came from.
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
}

impl Trace {
    /// Reads a text trace or an RMM log, plain or gzipped, whatever the file is called.
    pub fn open(path: &Path) -> Result<Self> {
        let trace = Self::read(path, File::open(path).map_err(|why| Error::in_file(path, why))?)?;
        if let Self { name, unmatched_frees: count @ 1.., .. } = &trace {
            output::note(format_args!(
                "note: {name}: left out frees of blocks allocated before the log began: {count}"
            ));
        }
        Ok(trace)
    }

    /// Reads from `input`, which errors call `path`.
    pub fn read(path: &Path, input: impl Read) -> Result<Self> {
        let mut lines = Lines::new(input).map_err(|error| Error::in_file(path, error))?;
        let trace = parse(&mut lines).map_err(|why| Error::at_line(path, lines.number(), why))?;
        if trace.ops.is_empty() {
            return Err(Error::in_file(path, "holds no allocations"));
        }
        Ok(Self { name: path.display().to_string(), ..trace })
    }

    /// `FILE:LINE` for the operation at `index`.
    pub fn locate(&self, index: usize) -> String {
        format!("{}:{}", self.name, self.lines[index])
    }
}

/// Decided by the first line that is neither blank nor a comment.
enum Format {
    Text,
    Rmm(rmm::Log),
}

/// Text that may be read before any operation, and what each operation adds to that.
/// Together they stop a file of endless blank lines or comments.
const TEXT_ALLOWANCE: u64 = 16 << 20;
const TEXT_PER_OP: u64 = 1 << 10;

fn parse(lines: &mut Lines<impl Read>) -> Result<Trace, String> {
    let mut builder = Builder::default();
    let mut format = None;
    while lines.advance()? {
        if lines.bytes_read() > TEXT_ALLOWANCE + TEXT_PER_OP * builder.ops() {
            return Err(format!(
                "too much text that is not operations: the limit is {} MiB, plus {TEXT_PER_OP} \
                 bytes for each operation",
                TEXT_ALLOWANCE >> 20
            ));
        }
        let (content, comment) = lines.content_and_comment();
        if content.is_empty() {
            text::check_version(comment)?;
            continue;
        }
        let content = str::from_utf8(content).map_err(|_| "not UTF-8 text")?;
        builder.set_line(lines.number());
        match &mut format {
            Some(Format::Rmm(log)) => log.row(content, &mut builder)?,
            None if rmm::is_delimited(content) => {
                format = Some(Format::Rmm(rmm::Log::from_header(content)?));
            }
            Some(Format::Text) | None => {
                format = Some(Format::Text);
                text::operation(content, &mut builder)?;
            }
        }
    }
    Ok(builder.finish())
}

/// Parses a field that is decimal, or hexadecimal after `0x`.
fn number(what: &str, field: &str) -> Result<u64, String> {
    match field.strip_prefix("0x").or_else(|| field.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => field.parse(),
    }
    .map_err(|_| format!("the {what} {} is not a whole number from 0 to 2^64 - 1", quote(field)))
}

/// The start of `text`, safe to print on a terminal.
fn quote(text: &str) -> String {
    let start: String = text.chars().take(40).collect();
    format!("`{}{}`", start.escape_debug(), if start.len() < text.len() { "..." } else { "" })
}
