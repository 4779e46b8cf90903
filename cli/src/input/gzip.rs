//! Unpacks gzip data as it is read, and stops a small file from growing without end.

use std::io::{self, Read, Take};

use flate2::read::MultiGzDecoder;

use super::peek::peek;

/// Recorded traces shrink about fivefold, and gzip can do no better than about a thousandfold.
const MAX_EXPANSION: u64 = 100;
/// Up to this many bytes, any expansion is harmless.
const EXPANSION_ALLOWANCE: u64 = 16 << 20;

/// `input`, unpacked if it is gzip data.
pub fn unpack<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (start, input) = peek(input, 2)?;
    Ok(match start[..] {
        [0x1f, 0x8b] => {
            Box::new(Gzip { decoder: MultiGzDecoder::new(input.take(u64::MAX)), unpacked: 0 })
        }
        _ => Box::new(input),
    })
}

struct Gzip<R> {
    /// `Take` counts the packed bytes.
    decoder: MultiGzDecoder<Take<R>>,
    unpacked: u64,
}

impl<R: Read> Read for Gzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.decoder.read(buffer))
            .map_err(|why| io::Error::other(format!("damaged or truncated gzip data: {why}")))?;
        self.unpacked += count as u64;
        let packed = u64::MAX - self.decoder.get_ref().limit();
        if self.unpacked > EXPANSION_ALLOWANCE.max(packed * MAX_EXPANSION) {
            return Err(io::Error::other(format!(
                "gzip data expands over the limit of {MAX_EXPANSION} times: if the file is \
                 genuine, unpack it first"
            )));
        }
        Ok(count)
    }
}
