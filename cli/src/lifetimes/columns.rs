//! Which column of a plan's table holds what, and the buffer that one row describes.

use std::ops::Range;

use csv::StringRecord;

use crate::input::header::{Column, Header};
use crate::input::{number, quote};

/// The names after the first are those that MiniMalloc also reads.
pub const REQUIRED: [Column; 4] =
    [&["id", "buffer", "buffer_id"], &["lower", "begin", "start"], &["upper", "end"], &["size"]];
const ALIGNMENT: Column = &["alignment", "align"];
const STEPS_FROM_0: &str = ", and steps count from 0: add the same number to every step";

/// One row's values.
pub struct Buffer<'a> {
    pub id: &'a str,
    pub steps: Range<u64>,
    pub size: u64,
    pub alignment: u64,
}

/// Where each value stands in a row.
pub struct Columns {
    pub header: Header,
    id: usize,
    lower: usize,
    upper: usize,
    size: usize,
    alignment: Option<usize>,
}

impl Columns {
    pub fn new(header: Header) -> Result<Self, String> {
        let [id, lower, upper, size] = REQUIRED.map(|column| {
            find(&header, column)?.ok_or_else(|| {
                format!(
                    "the header has no column {}: it needs id, lower, upper and size",
                    column[0]
                )
            })
        });
        let (id, lower, upper, size) = (id?, lower?, upper?, size?);
        let alignment = find(&header, ALIGNMENT)?;
        if let Some(name) = header.names.iter().find(|name| name.contains("align"))
            && alignment.is_none()
        {
            return Err(format!("if the column {} is the alignment, name it so", quote(name)));
        }
        Ok(Self { header, id, lower, upper, size, alignment })
    }

    /// What must be added to the column of upper steps. `end` is the last step, not the one after.
    pub fn upper_shortfall(&self) -> u64 {
        u64::from(self.header.names[self.upper] == "end")
    }

    /// What the user should know of how the columns are read.
    pub fn notes(&self) -> Vec<String> {
        let is_read = |column: usize| {
            [self.id, self.lower, self.upper, self.size].contains(&column)
                || self.alignment == Some(column)
        };
        let note = |(column, name): (usize, &String)| {
            let cost = match (&**name, is_read(column)) {
                ("end", true) => return Some("a buffer is still live at its step `end`".into()),
                ("", _) | (_, true) => return None,
                ("offset", _) => ": no buffer keeps its place, and every offset is chosen anew",
                ("gaps", _) => {
                    ": buffers keep their bytes in their gaps, so the peak may be higher"
                }
                _ => "",
            };
            Some(format!("ignoring the column {}{cost}", quote(name)))
        };
        self.header.names.iter().enumerate().filter_map(note).collect()
    }

    /// Whether `row` is blank, a `#` comment with no value in it, or the header again.
    pub fn is_filler(&self, row: &StringRecord) -> bool {
        let (cells, names) = (|| row.iter().map(unpadded), &self.header.names);
        let is_number = |cell| matches!(number::parse(cell, true), Ok(_) | Err(number::NEGATIVE));
        // A spreadsheet's errors, such as `#N/A`, stand where values should.
        let is_error = |cell: &str| cell.starts_with('#') && !cell.contains(' ');
        let has_value = || cells().any(is_number) || cells().skip(1).any(is_error);
        cells().all(str::is_empty)
            || (row.as_slice().trim_start().starts_with('#') && !has_value())
            || (row.len() == names.len()
                && cells().zip(names).all(|(cell, name)| cell.eq_ignore_ascii_case(name)))
    }

    pub fn buffer<'r>(&self, row: &'r StringRecord) -> Result<Buffer<'r>, String> {
        let Header { names, delimiter, .. } = &self.header;
        let mut beyond = row.iter().skip(self.header.width()).map(unpadded);
        if let Some(extra) = beyond.find(|cell| !cell.is_empty()) {
            let (extra, delimiter) = (quote(extra), char::from(*delimiter));
            return Err(format!(
                "{extra} lies beyond the header's last column: quote a cell that holds {delimiter:?}"
            ));
        }
        let cell = |column: usize| row.get(column).map(unpadded).filter(|cell| !cell.is_empty());
        let required = |column: usize| {
            cell(column).ok_or_else(|| format!("the row has no value for {}", names[column]))
        };
        let number = |column: usize| {
            let cell = required(column)?;
            number::parse(cell, *delimiter == b',').map_err(|cause| {
                let is_step =
                    cause == number::NEGATIVE && [self.lower, self.upper].contains(&column);
                let cure = if is_step { STEPS_FROM_0 } else { "" };
                format!("{} {} {cause}{cure}", names[column], quote(cell))
            })
        };

        let id = required(self.id)?;
        if id.contains(char::REPLACEMENT_CHARACTER) {
            return Err(format!("the id {} is not UTF-8: save the file as CSV UTF-8", quote(id)));
        }
        let lower = number(self.lower)?;
        let upper = (number(self.upper)?.checked_add(self.upper_shortfall()))
            .ok_or("the step after end does not fit in 64 bits")?;
        let size = number(self.size)?;
        let alignment = self.alignment.filter(|&it| cell(it).is_some()).map_or(Ok(1), number)?;
        Ok(Buffer { id, steps: lower..upper, size, alignment })
    }
}

/// Where `column` is. Beside its usual name, any other name of it is just another column.
fn find(header: &Header, column: Column) -> Result<Option<usize>, String> {
    let names = if header.positions(column[0]).next().is_some() { &column[..1] } else { column };
    let mut found = names.iter().flat_map(|name| header.positions(name));
    match (found.next(), found.next()) {
        (_, Some(_)) => Err(format!("the header has the column {} twice", column[0])),
        (first, None) => Ok(first),
    }
}

/// A cell without its padding, or the quotes that padding hid. An id keeps any other quotes.
fn unpadded(cell: &str) -> &str {
    let trimmed = cell.trim();
    let unquoted = trimmed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    unquoted.filter(|_| cell.starts_with(' ')).map_or(trimmed, str::trim)
}
