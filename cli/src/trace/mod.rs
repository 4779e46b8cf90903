//! Allocation traces: checked once when read, then replayed with no look-ups.

mod builder;
mod lines;
mod ops;
mod reader;
mod recorded;
mod rmm;
#[cfg(test)]
mod tests;
mod text;
mod torch;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use builder::Builder;
pub use ops::{Op, Trace};
pub use recorded::{Gap, Recorder, Refusal, Torch};

use crate::error::{Error, Result};
use crate::{input, output};

impl Trace {
    /// Reads a trace of any format, plain or gzipped, whatever the file is called, and prints its
    /// notes. `device` picks one of the devices in a file of PyTorch's.
    pub fn open(path: &Path, device: Option<u64>) -> Result<Self> {
        let file = File::open(path).map_err(|why| Error::in_file(path, why))?;
        let trace = Self::load(path, &file, file.metadata().map_or(0, |it| it.len()), device)?;
        let name = &trace.name;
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
            (None, text) => reader::read(path, text)?,
            (Some(format), input) => torch::read(format, input, least_bytes, device)
                .map_err(|why| Error::in_file(path, why))?,
        };
        if trace.slots == 0 {
            return Err(Error::in_file(path, "holds no allocations"));
        }
        if device.is_some() && trace.torch.device.is_none() {
            trace.notes.push("this format has no devices, so `--trace-device` does nothing".into());
        }
        Ok(Self { name: path.display().to_string(), ..trace })
    }
}
