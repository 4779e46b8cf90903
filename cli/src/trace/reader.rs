//! Walks a file's lines, finds out which format they are in, and hands them to it.

use std::fmt::Display;
use std::io::Read;
use std::path::Path;

use super::builder::Builder;
use super::lines::Lines;
use super::ops::Trace;
use super::{rmm, text};
use crate::error::{Error, Result};
use crate::input::header::MAX_TITLE_LINES;

/// Text that may be read before any operation, and what each operation adds to that.
/// Together they stop a file of endless blank lines or comments.
const TEXT_ALLOWANCE: u64 = 16 << 20;
const TEXT_PER_OP: u64 = 1 << 10;

enum Format {
    Text,
    Rmm(Box<rmm::Log>),
}

impl Format {
    fn add(&mut self, line: &str, trace: &mut Builder) -> Result<(), String> {
        match self {
            Self::Text => text::operation(line, trace),
            Self::Rmm(log) => log.row(line, trace),
        }
    }

    /// Whether `line`, which is wrong as it stands, could be the start of one that is right.
    fn could_go_on(&mut self, line: &str, trace: &Builder) -> bool {
        match self {
            Self::Text => text::could_go_on(line, trace),
            Self::Rmm(log) => log.could_go_on(line),
        }
    }
}

pub struct Reader<'a, R> {
    path: &'a Path,
    lines: Lines<R>,
    /// The current line without its comment.
    line: String,
    trace: Builder,
}

impl<'a, R: Read> Reader<'a, R> {
    pub fn new(path: &'a Path, text: R) -> Self {
        Self { path, lines: Lines::new(text), line: String::new(), trace: Builder::default() }
    }

    pub fn read(mut self) -> Result<Trace> {
        if !self.advance()? {
            return Ok(Trace::default());
        }
        let mut format = match text::operation(&self.line, &mut self.trace) {
            Ok(()) => Format::Text,
            Err(why) => {
                let neither = self.fault(format_args!("{why}; {}", rmm::NEEDS_HEADER));
                Format::Rmm(self.find_log()?.ok_or(neither)?.into())
            }
        };
        while self.advance()? {
            let Err(why) = format.add(&self.line, &mut self.trace) else { continue };
            // A program that is killed can leave half a line. All before it is still good.
            if self.lines.is_unfinished() && format.could_go_on(&self.line, &self.trace) {
                return Ok(Trace { cut_line: Some(self.lines.number()), ..self.trace.finish() });
            }
            return Err(self.fault(why));
        }
        Ok(self.trace.finish())
    }

    /// Moves past any titles to an RMM log's header. One that lacks a column is an error.
    fn find_log(&mut self) -> Result<Option<rmm::Log>> {
        let mut near_miss = None;
        for _ in 0..MAX_TITLE_LINES {
            match rmm::Log::from_header(&self.line) {
                Some(Ok(log)) => return Ok(Some(log)),
                Some(Err(why)) => near_miss = near_miss.or(Some(self.fault(why))),
                None => {}
            }
            if !self.advance()? {
                break;
            }
        }
        near_miss.map_or(Ok(None), Err)
    }

    /// Moves to the next line that is neither blank nor a comment, if there is one.
    fn advance(&mut self) -> Result<bool> {
        while self.lines.advance().map_err(|why| self.fault(why))? {
            if self.lines.bytes_read() > TEXT_ALLOWANCE + TEXT_PER_OP * self.trace.ops() {
                return Err(self.fault(format_args!(
                    "too much text that is not operations: the limit is {} MiB, plus \
                     {TEXT_PER_OP} bytes for each operation",
                    TEXT_ALLOWANCE >> 20
                )));
            }
            let (content, comment) = self.lines.content_and_comment();
            if !content.trim().is_empty() {
                content.as_ref().clone_into(&mut self.line);
                self.trace.set_line(self.lines.number());
                return Ok(true);
            }
            text::check_version(comment).map_err(|why| self.fault(why))?;
        }
        Ok(false)
    }

    fn fault(&self, cause: impl Display) -> Error {
        Error::at_line(self.path, self.lines.number(), cause)
    }
}
