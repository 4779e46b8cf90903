//! The CSV logs of RMM's logging resource adaptor: `Thread,Time,Action,Pointer,Size,Stream`.

use std::collections::{BTreeSet, HashMap};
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
    /// The stream of each pointer's last row. A pointer that is not here is older than the log.
    owners: HashMap<u64, u64>,
    /// Each stream as the log writes it.
    handles: BTreeSet<String>,
    /// Numbers the threads that have used [`PER_THREAD_STREAM`].
    threads: HashMap<String, u64>,
    older_blocks: u64,
    failures: u64,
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
            owners: HashMap::new(),
            handles: BTreeSet::new(),
            threads: HashMap::new(),
            older_blocks: 0,
            failures: 0,
            header,
        })
    }

    pub fn row(&mut self, line: &str, trace: &mut Builder) -> Result<(), String> {
        let fits = self.split(line) || self.split(&plain(line));
        if self.is_blank_from(0) {
            return Ok(());
        }
        if line.trim_start().starts_with('#') {
            return Err(format!(
                "{} starts with a spreadsheet's error or a comment: correct the cell, or put a \
                 space after the `#`",
                quote(line.trim())
            ));
        }
        if !fits {
            let (count, width) = (self.cells.len(), self.header.width());
            return Err(format!("the header has {width} fields, but {} has {count}", quote(line)));
        }
        let [action, pointer, size, stream] = self.columns.map(|column| bare(&self.cells[column]));
        let is = |name: &str| action.eq_ignore_ascii_case(name);
        let is_free = is("free") || is("deallocate");
        if is("allocate failure") || is("Action") {
            self.failures += u64::from(!is("Action"));
            return Ok(());
        }
        if !is("allocate") && !is_free {
            let action = quote(action);
            return Err(format!(
                "expected `allocate`, `free`, `deallocate` or `allocate failure`, found {action}"
            ));
        }
        let (pointer, bytes) = (self.number("pointer", pointer)?, self.number("size", size)?);
        let handle = self.number("stream", stream)?;
        if !self.handles.contains(stream) {
            self.handles.insert(stream.to_owned());
        }
        // Every empty block has the null pointer.
        if (pointer, bytes) == (0, 0) {
            return Ok(());
        }
        let stream = self.stream(handle);
        match (is_free, self.owners.insert(pointer, stream)) {
            (false, _) => return trace.alloc(pointer, bytes, stream),
            (true, None) => {
                self.older_blocks += 1;
                trace.alloc_at_start(pointer, bytes, stream)?;
            }
            (true, Some(owner)) if owner != stream && trace.is_live(pointer) => {
                trace.record_use(pointer, stream)?;
            }
            (true, Some(_)) => {}
        }
        trace.free(pointer)
    }

    /// Whether `line` stops short of the last column, or in a stream that the log has had in full.
    pub fn is_cut(&mut self, line: &str) -> bool {
        let [.., stream] = self.columns;
        if !self.split(line) && !self.split(&plain(line)) {
            return self.cells.len() < self.header.width() && !self.is_blank_from(0);
        }
        let handle = bare(&self.cells[stream]);
        let is_start = (self.handles.range(handle.to_owned()..).next())
            .is_some_and(|whole| whole != handle && whole.starts_with(handle));
        line.ends_with(handle) && (is_start || handle == "0x") && !self.is_blank_from(0)
    }

    /// What the user should know of how the rows were read.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        [
            (
                "blocks that are older than the log, and count as live from its start",
                self.older_blocks,
            ),
            ("left out requests that RMM had no memory for", self.failures),
        ]
        .into_iter()
        .filter(|&(_, count)| count > 0)
        .map(|(what, count)| format!("{what}: {count}"))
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

/// Only a `#` that stands alone starts a comment, since spreadsheets write `#N/A` and `####`.
pub fn split_comment(line: &str) -> Option<(&str, &str)> {
    let mut splits = line.match_indices('#').map(|(at, _)| (&line[..at], &line[at + 1..]));
    splits.find(|(before, after)| {
        before.chars().next_back().is_none_or(char::is_whitespace)
            && after.chars().next().is_none_or(|next| next == ' ')
    })
}

/// A line without its indent and its quotes, for when those do not mark out cells. A spreadsheet
/// that holds a whole row in one cell, for one, saves it inside a single pair.
fn plain(line: &str) -> String {
    line.trim().replace('"', "")
}
