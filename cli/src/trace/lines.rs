//! The lines of a text trace or log that are neither blank nor comments, with any line ending.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use super::text;
use crate::error::{Error, Result};

const MAX_LINE: usize = 64 << 10;
/// Text that may be read before any operation, and what each operation adds to that.
/// Together they stop a file of endless blank lines or comments.
const TEXT_ALLOWANCE: u64 = 16 << 20;
const TEXT_PER_OP: u64 = 1 << 10;

/// A cursor over a text's lines.
pub struct Lines<'a, R> {
    path: &'a Path,
    text: BufReader<R>,
    line: Vec<u8>,
    /// Counts one byte for each line ending.
    bytes_read: u64,
    /// Splits a line where its comment starts. Each format has its own rule.
    pub split_comment: fn(&str) -> Option<(&str, &str)>,
    /// The current line without its comment.
    pub content: String,
    /// The current line's number, from 1.
    pub number: u64,
    /// False if the file stops in the current line, and not after it.
    pub has_ending: bool,
}

impl<'a, R: Read> Lines<'a, R> {
    pub fn new(path: &'a Path, text: R) -> Self {
        let (text, line, content) = (BufReader::new(text), Vec::new(), String::new());
        let split_comment = text::split_comment;
        Self {
            path,
            text,
            line,
            bytes_read: 0,
            split_comment,
            content,
            number: 0,
            has_ending: false,
        }
    }

    /// An error that names the current line.
    pub fn fault(&self, cause: impl Display) -> Error {
        Error::at_line(self.path, self.number, cause)
    }

    /// Moves to the next line with content, if there is one. `ops` counts the operations so far.
    pub fn advance(&mut self, ops: u64) -> Result<bool> {
        loop {
            self.number += 1;
            self.has_ending = self.read_line().map_err(|why| self.fault(why))?;
            self.bytes_read += self.line.len() as u64 + 1;
            if !self.has_ending && self.line.is_empty() {
                return Ok(false);
            }
            if self.line.len() > MAX_LINE {
                return Err(self.fault(format!("the line is over the limit of {MAX_LINE} bytes")));
            }
            if self.bytes_read > TEXT_ALLOWANCE + TEXT_PER_OP * ops {
                return Err(self.fault(format!(
                    "too much text that is not operations: the limit is {} MiB, plus \
                     {TEXT_PER_OP} bytes for each operation",
                    TEXT_ALLOWANCE >> 20
                )));
            }
            // Joined files have a byte-order mark in the middle, and DOS tools end in Ctrl-Z.
            let line = String::from_utf8_lossy(&self.line);
            let line = line.trim_start_matches('\u{feff}').trim_end_matches('\x1a');
            let (content, comment) = (self.split_comment)(line).unwrap_or((line, ""));
            if !content.trim().is_empty() {
                content.clone_into(&mut self.content);
                return Ok(true);
            }
            text::check_version(comment).map_err(|why| self.fault(why))?;
        }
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
}
