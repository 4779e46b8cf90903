//! Lines of bounded length from a plain or gzipped file, with any line ending.

use std::io::{self, BufRead, BufReader, Chain, Cursor, Read, Take};

use flate2::read::MultiGzDecoder;

const MAX_LINE: usize = 64 << 10;
/// Recorded traces shrink about fivefold, and gzip can do no better than about a thousandfold.
const MAX_EXPANSION: u64 = 100;
/// Up to this much text, any expansion is harmless.
const EXPANSION_ALLOWANCE: u64 = 16 << 20;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const UTF8_BOM: &[u8] = b"\xef\xbb\xbf";

/// The file with its first bytes put back. `Take` counts what has been read from it.
type Raw<R> = Take<Chain<Cursor<Vec<u8>>, R>>;

enum Source<R> {
    Plain(Raw<R>),
    Gzip(Box<MultiGzDecoder<Raw<R>>>),
}

impl<R: Read> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(raw) => raw.read(buffer),
            Self::Gzip(decoder) => decoder.read(buffer).map_err(|error| {
                io::Error::new(error.kind(), format!("damaged or truncated gzip data: {error}"))
            }),
        }
    }
}

/// A cursor over a file's lines.
pub struct Lines<R> {
    text: BufReader<Source<R>>,
    line: Vec<u8>,
    number: u64,
    bytes_read: u64,
}

impl<R: Read> Lines<R> {
    pub fn new(mut input: R) -> io::Result<Self> {
        let mut magic = Vec::new();
        input.by_ref().take(2).read_to_end(&mut magic)?;
        let is_gzip = magic == GZIP_MAGIC;
        let raw = Cursor::new(magic).chain(input).take(u64::MAX);
        let source = if is_gzip {
            Source::Gzip(MultiGzDecoder::new(raw).into())
        } else {
            Source::Plain(raw)
        };
        Ok(Self { text: BufReader::new(source), line: Vec::new(), number: 0, bytes_read: 0 })
    }

    /// The current line's number, from 1.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Bytes of text up to the end of the current line, counting one for each line ending.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// The current line before and after its first `#`, trimmed.
    pub fn content_and_comment(&self) -> (&[u8], &[u8]) {
        let line = self.line.strip_prefix(UTF8_BOM).unwrap_or(&self.line);
        let mut parts = line.splitn(2, |&byte| byte == b'#').map(<[u8]>::trim_ascii);
        (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
    }

    /// Moves to the next line, or returns `false` at the end of the file.
    pub fn advance(&mut self) -> Result<bool, String> {
        self.number += 1;
        let ended = self.read_line().map_err(|error| error.to_string())?;
        self.bytes_read += self.line.len() as u64 + 1;
        if self.number == 1 && matches!(self.line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            return Err("the file is UTF-16: save it as UTF-8".to_owned());
        }
        if self.line.len() > MAX_LINE {
            return Err(format!("the line is over the limit of {MAX_LINE} bytes"));
        }
        if self.is_bomb() {
            return Err(format!(
                "gzip data expands over the limit of {MAX_EXPANSION} times: if the file is \
                 genuine, unpack it first"
            ));
        }
        Ok(ended || !self.line.is_empty())
    }

    /// Reads until a line ending, which returns `true`, or the line is too long, or input ends.
    fn read_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        while self.line.len() <= MAX_LINE {
            let text = self.text.fill_buf()?;
            let end = text.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let (part, rest) = text.split_at(end.unwrap_or(text.len()));
            self.line.extend_from_slice(part);
            let (length, ending) = (part.len(), rest.first().copied());
            self.text.consume(length + usize::from(ending.is_some()));
            if ending == Some(b'\r') && self.text.fill_buf()?.starts_with(b"\n") {
                self.text.consume(1);
            }
            if ending.is_some() || length == 0 {
                return Ok(ending.is_some());
            }
        }
        Ok(false)
    }

    fn is_bomb(&self) -> bool {
        let Source::Gzip(decoder) = self.text.get_ref() else { return false };
        let compressed = u64::MAX - decoder.get_ref().limit();
        self.bytes_read > EXPANSION_ALLOWANCE.max(compressed * MAX_EXPANSION)
    }
}
