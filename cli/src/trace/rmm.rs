//! The CSV logs of RMM's logging resource adaptor: `Thread,Time,Action,Pointer,Size,Stream`.

use std::collections::{HashMap, HashSet};
use std::io::{Cursor, SeekFrom};

use csv::StringRecord;

use super::builder::Builder;
use super::text;
use crate::input::header::{self, Column, Header, bare};
use crate::input::{number, quote};

pub const NEEDS_HEADER: &str =
    "an RMM log needs the header `Thread,Time,Action,Pointer,Size,Stream`";
const COLUMNS: [Column; 4] = [&["action"], &["pointer"], &["size"], &["stream"]];

/// `CU_STREAM_PER_THREAD`: one handle that stands for a different stream in each thread.
const PER_THREAD_STREAM: u64 = 0x2;
/// Further threads share these streams, so that threads alone never pass the limit on streams.
const MAX_THREAD_STREAMS: u64 = 1 << 15;

/// The reader's state from one row to the next.
pub struct Log {
    header: Header,
    /// Where each of [`COLUMNS`] is in a row.
    columns: [usize; 4],
    thread_column: Option<usize>,
    /// Is given one line at a time, so that a stray quote cannot swallow the rows after it.
    splitter: csv::Reader<Cursor<String>>,
    cells: StringRecord,
    /// Tells a double free from the free of a block that is older than the log.
    seen: HashSet<u64>,
    /// Numbers the threads that have used [`PER_THREAD_STREAM`].
    threads: HashMap<String, u64>,
    /// Frees that were left out because their blocks are older than the log.
    pub older_frees: u64,
}

impl Log {
    /// `None` if `line` is nothing like a log's header, and an error if it lacks a column.
    pub fn from_header(line: &str) -> Option<Result<Self, String>> {
        let readings = [&plain(line), line].map(|line| Header::read(line, &COLUMNS));
        readings.into_iter().flatten().max_by_key(|header| header.likeness).map(Self::new)
    }

    fn new(header: Header) -> Result<Self, String> {
        let find = |name| header.positions(name).next();
        let [action, pointer, size, stream] = COLUMNS.map(|names| {
            find(names[0]).ok_or_else(|| format!("no column {}: {NEEDS_HEADER}", names[0]))
        });
        Ok(Self {
            columns: [action?, pointer?, size?, stream?],
            thread_column: find("thread"),
            splitter: header::rows(Cursor::default(), header.delimiter),
            cells: StringRecord::new(),
            seen: HashSet::new(),
            threads: HashMap::new(),
            older_frees: 0,
            header,
        })
    }

    pub fn row(&mut self, line: &str, trace: &mut Builder) -> Result<(), String> {
        let fits = self.split(line) || self.split(&plain(line));
        if self.is_blank_from(0) {
            return Ok(());
        }
        if !fits {
            let (count, width) = (self.cells.len(), self.header.width());
            return Err(format!("the header has {width} fields, but {} has {count}", quote(line)));
        }
        let [action, pointer, size, stream] = self.columns.map(|column| bare(&self.cells[column]));
        let is = |name: &str| action.eq_ignore_ascii_case(name);
        if is("allocate failure") || is("Action") {
            return Ok(());
        }
        if !is("allocate") && !is("free") {
            let action = quote(action);
            return Err(format!(
                "expected `allocate`, `free` or `allocate failure`, found {action}"
            ));
        }
        let (pointer, bytes) = (self.number("pointer", pointer)?, self.number("size", size)?);
        match (is("allocate"), pointer) {
            // Every empty block has the null pointer.
            (_, 0) if bytes == 0 => Ok(()),
            (true, _) => {
                let handle = self.number("stream", stream)?;
                self.seen.insert(pointer);
                trace.alloc(pointer, bytes, self.stream(handle))
            }
            (false, _) if self.seen.insert(pointer) => {
                self.older_frees += 1;
                Ok(())
            }
            (false, _) => trace.free(pointer),
        }
    }

    /// Whether `line` stops short of the last column, or of the stream's first digit.
    pub fn could_go_on(&mut self, line: &str) -> bool {
        let [.., stream] = self.columns;
        match self.split(line) {
            true => matches!(bare(&self.cells[stream]), "" | "0x"),
            false => self.cells.len() < self.header.width(),
        }
    }

    /// Makes `line` the current row, and says whether it has the header's columns.
    fn split(&mut self, line: &str) -> bool {
        line.clone_into(self.splitter.get_mut().get_mut());
        (self.splitter.seek_raw(SeekFrom::Start(0), csv::Position::new()))
            .and_then(|()| self.splitter.read_record(&mut self.cells))
            .expect("text in memory can be read");
        self.cells.len() >= self.header.width() && self.is_blank_from(self.header.names.len())
    }

    fn is_blank_from(&self, column: usize) -> bool {
        self.cells.iter().skip(column).all(|cell| bare(cell).is_empty())
    }

    /// Parses a number as C or C++ prints it, or as a spreadsheet saves it.
    fn number(&self, what: &str, cell: &str) -> Result<u64, String> {
        match cell.as_bytes() {
            null if null.eq_ignore_ascii_case(b"(nil)") => Ok(0),
            [b'0', b'x' | b'X', ..] => text::number(what, cell),
            _ => number::parse(cell, self.header.delimiter == b',')
                .map_err(|cause| format!("the {what} {} {cause}", quote(cell))),
        }
    }

    /// The stream that `handle` means in the current row.
    fn stream(&mut self, handle: u64) -> u64 {
        let (PER_THREAD_STREAM, Some(column)) = (handle, self.thread_column) else { return handle };
        let next = self.threads.len() as u64;
        let thread = *self.threads.entry(bare(&self.cells[column]).to_owned()).or_insert(next);
        // Handles are addresses, and none is this high.
        u64::MAX - thread % MAX_THREAD_STREAMS
    }
}

/// A line without its indent and its quotes, for when those do not mark out cells. A spreadsheet
/// that holds a whole row in one cell, for one, saves it inside a single pair.
fn plain(line: &str) -> String {
    line.trim().replace('"', "")
}
