//! The CSV logs of RMM's logging resource adaptor: `Thread,Time,Action,Pointer,Size,Stream`.

use std::collections::HashSet;

use super::{Builder, number, quote};

const COLUMNS: [&str; 4] = ["Action", "Pointer", "Size", "Stream"];

/// Whether a file whose first line is `line` is a table and not a text trace.
pub fn is_delimited(line: &str) -> bool {
    let is_operation = matches!(line.split_whitespace().next(), Some("a" | "A" | "f" | "F"));
    !is_operation && line.contains([',', ';', '\t', '|'])
}

/// The reader's state from one row to the next.
pub struct Log {
    delimiter: char,
    width: usize,
    /// Where each of [`COLUMNS`] is in a row.
    columns: [usize; 4],
    /// Tells a double free from the free of a block that is older than the log.
    seen: HashSet<u64>,
}

impl Log {
    /// Finds the columns by name, so that a log saved by a spreadsheet or a data frame still reads.
    pub fn from_header(header: &str) -> Result<Self, String> {
        let delimiter = [',', ';', '\t'].into_iter().find(|&c| header.contains(c)).unwrap_or('|');
        let names: Vec<_> = fields(header, delimiter).collect();
        let mut columns = [0; 4];
        for (column, wanted) in columns.iter_mut().zip(COLUMNS) {
            let found = names.iter().position(|name| name.eq_ignore_ascii_case(wanted));
            *column = found.ok_or_else(|| {
                format!(
                    "no `{wanted}` column in {}: an RMM log starts with \
                     `Thread,Time,Action,Pointer,Size,Stream`",
                    quote(header)
                )
            })?;
        }
        Ok(Self { delimiter, width: names.len(), columns, seen: HashSet::new() })
    }

    pub fn row(&mut self, row: &str, trace: &mut Builder) -> Result<(), String> {
        let fields: Vec<_> = fields(row, self.delimiter).collect();
        if fields.iter().all(|field| field.is_empty()) {
            return Ok(());
        }
        if fields.len() != self.width {
            return Err(format!("{} fields, but the header has {}", fields.len(), self.width));
        }
        let [action, pointer, size, stream] = self.columns.map(|column| fields[column]);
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
        let (pointer, bytes) = (address("pointer", pointer)?, number("size", size)?);
        match (is("allocate"), pointer) {
            // Every empty block has the null pointer.
            (_, 0) if bytes == 0 => Ok(()),
            (true, _) => {
                self.seen.insert(pointer);
                trace.alloc(pointer, bytes, address("stream", stream)?)
            }
            (false, _) if self.seen.insert(pointer) => {
                trace.skip_free();
                Ok(())
            }
            (false, _) => trace.free(pointer),
        }
    }
}

/// No field of a log holds a delimiter, so quotes only ever wrap a whole field.
fn fields(row: &str, delimiter: char) -> impl Iterator<Item = &str> {
    row.split(delimiter).map(|field| field.trim_matches(|c: char| c == '"' || c.is_whitespace()))
}

/// Parses a pointer as C or C++ prints it.
fn address(what: &str, field: &str) -> Result<u64, String> {
    if field == "(nil)" { Ok(0) } else { number(what, field) }
}
