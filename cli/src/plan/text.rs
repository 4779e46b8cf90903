//! Reads a file as text, in the encodings and line endings that spreadsheets save.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

const MAX_FILE_BYTES: u64 = 256 << 20;

pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::in_file(path, error))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::in_file(path, format!("larger than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    decode(&bytes).map_err(|cause| Error::in_file(path, cause))
}

/// Lines end in `\n`. What cannot be decoded becomes U+FFFD, which is harmless in a title or a note.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let text = match bytes {
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            return Err("this is a workbook or an archive: save the sheet as CSV");
        }
        [0x1f, 0x8b, ..] => return Err("this is compressed with gzip: unpack it first"),
        [0xff, 0xfe, ..] | [1..=127, 0, 1..=127, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, 0, 1..=127, ..] => utf16(bytes, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    if text.contains('\0') {
        return Err("this is not UTF-8 or UTF-16 text: save it as CSV UTF-8");
    }
    // Files that were joined have a byte-order mark in the middle, and DOS tools end in Ctrl-Z.
    Ok(text.replace(['\u{feff}', '\u{1a}'], "").replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units = bytes.chunks(2).map(|pair| pair.try_into().map_or(0xfffd, unit));
    char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}
