//! Finds out what kind of file this is, and turns text into UTF-8.

use std::io::{self, Read};

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::peek::peek;
use super::pickle::Pickle;

/// Enough of a file to know its kind by.
const START: u64 = 128;

/// The kinds of file that are not read line by line.
#[derive(Clone, Copy)]
pub enum Structured {
    Pickle,
    Json,
}

/// `input` as lines of UTF-8.
pub fn decode<'a>(input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    match decode_any(input)? {
        (None, text) => Ok(text),
        (Some(Structured::Pickle), _) => Err(io::Error::other("this is a Python pickle, not CSV")),
        (Some(Structured::Json), _) => Err(io::Error::other("this is JSON, not CSV")),
    }
}

/// The kind of `input`, and its bytes: a pickle's as they are, and any text's as UTF-8.
pub fn decode_any<'a>(
    input: impl Read + 'a,
) -> io::Result<(Option<Structured>, Box<dyn Read + 'a>)> {
    let (start, input) = peek(input, START)?;
    if Pickle::starts(&start) {
        return Ok((Some(Structured::Pickle), Box::new(input)));
    }
    let (start, text) = peek(to_utf8(&start, input)?, START)?;
    match unspaced(&start)[..] {
        [b'[', b'[', b'0'..=b'9' | b'-' | b']', ..] => Err(io::Error::other(
            "this is a list of numbers, as `export_memory_timeline` writes, and names no block: \
             use `export_chrome_trace`, or take a memory snapshot",
        )),
        [b'{', b'"' | b'}', ..] | [b'[', b'{' | b'[' | b']', ..] => {
            Ok((Some(Structured::Json), Box::new(text)))
        }
        _ => Ok((None, Box::new(text))),
    }
}

/// `input`, which begins with `start`, as UTF-8 with no byte-order mark.
///
/// Bytes of other encodings become U+FFFD, which is harmless in a title, a comment or a name.
fn to_utf8<R: Read>(start: &[u8], input: R) -> io::Result<impl Read + use<R>> {
    if let Some(what) = other_format(start) {
        return Err(io::Error::other(what));
    }
    // The library knows UTF-16 by its mark alone, and docs/plans.md promises it without one too.
    let unmarked = match start {
        [1..=127, 0, 1..=127, 0, ..] => UTF_16LE,
        [0, 1..=127, 0, 1..=127, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(decoder.encoding(Some(unmarked)).bom_override(true).strip_bom(true).build(input))
}

/// Names the files that are most often given by mistake.
fn other_format(start: &[u8]) -> Option<&'static str> {
    Some(match unspaced(start)[..] {
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            "this is a workbook or an archive, such as `torch.save` writes: save the sheet as CSV, \
             unpack it, or use `pickle.dump`"
        }
        [0x1f, 0x8b, ..] => "this is compressed with gzip: unpack it first",
        [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', b'X', b'Z', ..]
        | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            "this is compressed with zstd, xz or bzip2: unpack it first"
        }
        [b'<', b'!', b'D' | b'd', ..] | [b'<', b'h', b't', b'm', b'l', ..] => {
            "this is a web page: give the file that it was made from, or download the raw file"
        }
        ref text if text.starts_with(b"versionhttps://git-lfs") => {
            "this is a Git LFS pointer: fetch the file with `git lfs pull`"
        }
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "this is UTF-32: save it as UTF-8",
        _ => return None,
    })
}

fn unspaced(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).collect()
}
