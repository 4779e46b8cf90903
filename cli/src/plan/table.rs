//! Finds the table of lifetimes in a CSV file's text, and reads its rows.

use std::collections::HashMap;
use std::path::Path;

use csv::StringRecord;
use vmpool::plan::Lifetimes;

use super::number;
use crate::error::{Error, Result};

const MAX_BUFFERS: usize = 1_000_000;
/// The header is looked for in this many lines, blank ones aside.
const MAX_TITLE_LINES: usize = 100;
const MAX_HEADER_BYTES: usize = 1 << 20;
const DELIMITERS: [u8; 4] = *b",;\t|";
const REQUIRED: [&str; 4] = ["id", "lower", "upper", "size"];

/// What a file holds. The ids are in the order of the lifetimes.
#[derive(Default)]
pub struct Table {
    pub ids: Vec<String>,
    pub lifetimes: Lifetimes,
    /// Quoted for display.
    pub ignored_columns: Vec<String>,
    /// The sums of `upper` and `size` so far, by which a row of totals is known.
    sums: (u64, u64),
}

pub fn parse(path: &Path, text: &str) -> Result<Table> {
    let line_at = |byte: usize| {
        let start = text.len() - text[byte..].trim_start_matches('\n').len();
        1 + text[..start].matches('\n').count() as u64
    };
    let Some(header) = Header::find(text) else {
        let cause = if text.trim().is_empty() { "the file is empty" } else { "found no header" };
        let wanted = "it needs a row id,lower,upper,size, with commas, semicolons or tabs";
        return Err(Error::in_file(path, format!("{cause}: {wanted}")));
    };
    let columns =
        header.columns().map_err(|why| Error::at_line(path, line_at(header.start), why))?;

    let mut table = Table { ignored_columns: columns.ignored(), ..Table::default() };
    let mut row_of_id = HashMap::new();
    let mut reader = reader(&text[header.end..], header.delimiter);
    let mut row = StringRecord::new();
    let mut start = header.end;
    while reader.read_record(&mut row).map_err(|error| Error::in_file(path, error))? {
        let end = header.end + reader.position().byte() as usize;
        let fault = |cause: String| Error::at_line(path, line_at(start), cause);
        if row.as_slice().contains('\n') && text[start..end].matches('"').count() % 2 == 1 {
            return Err(fault("a quote is opened and never closed".into()));
        }
        if !header.is_filler(&row) {
            if table.ids.len() == MAX_BUFFERS {
                return Err(fault(format!("more than {MAX_BUFFERS} buffers")));
            }
            let id = columns.add(&row, &mut table).map_err(fault)?;
            if let Some(first) = row_of_id.insert(id.to_owned(), start) {
                let (id, line) = (quoted(id), line_at(first));
                return Err(fault(format!("the id {id} is already used on line {line}")));
            }
            table.ids.push(id.to_owned());
        }
        start = end;
    }
    Ok(table)
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes())
}

/// A cell without its padding, or the quotes that padding hid from the CSV reader.
fn unpadded(cell: &str) -> &str {
    let trimmed = cell.trim();
    let unquoted = trimmed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    unquoted.filter(|_| cell.starts_with(' ')).map_or(trimmed, str::trim)
}

/// A cell for a message: escaped, and cut short.
fn quoted(cell: &str) -> String {
    match cell.char_indices().nth(40) {
        Some((cut, _)) => format!("{:?}...", &cell[..cut]),
        None => format!("{cell:?}"),
    }
}

struct Header {
    /// The line's bytes within the text.
    start: usize,
    end: usize,
    delimiter: u8,
    /// In lower case.
    names: Vec<String>,
}

impl Header {
    /// The first line with the most of the required names, if that is at least two.
    fn find(text: &str) -> Option<Self> {
        let mut end = 0;
        let lines = text.split_inclusive('\n').map(|line| {
            end += line.len();
            (line, end)
        });
        let plausible = |line: &str| !line.trim().is_empty() && line.len() <= MAX_HEADER_BYTES;
        let (mut best, mut most) = (None, 1);
        for (line, end) in lines.filter(|(line, _)| plausible(line)).take(MAX_TITLE_LINES) {
            for delimiter in DELIMITERS {
                let cells = reader(line, delimiter).into_records().next()?.ok()?;
                let names: Vec<_> =
                    cells.iter().map(|cell| unpadded(cell).to_lowercase()).collect();
                let found = REQUIRED.iter().filter(|&name| names.iter().any(|n| n == name)).count();
                if found > most {
                    best = Some(Self { start: end - line.len(), end, delimiter, names });
                    most = found;
                }
            }
        }
        best
    }

    fn columns(&self) -> Result<Columns<'_>, String> {
        let find = |wanted: &[&str]| {
            let mut found = (0..self.names.len()).filter(|&i| wanted.contains(&&*self.names[i]));
            match (found.next(), found.next()) {
                (_, Some(_)) => Err(format!("the header has the column {} twice", wanted[0])),
                (first, None) => Ok(first),
            }
        };
        let require = |name| {
            find(&[name])?.ok_or_else(|| {
                format!("the header has no column {name}: it needs id, lower, upper and size")
            })
        };
        let [id, lower, upper, size] = REQUIRED.map(require);
        let (id, lower, upper, size) = (id?, lower?, upper?, size?);
        let alignment = find(&["alignment", "align"])?;
        if let Some(name) = self.names.iter().find(|name| name.contains("align"))
            && alignment.is_none()
        {
            return Err(format!("if the column {} is the alignment, name it so", quoted(name)));
        }
        Ok(Columns { header: self, id, lower, upper, size, alignment })
    }

    /// Whether `row` is blank, a `#` comment with no number in it, or the header again.
    fn is_filler(&self, row: &StringRecord) -> bool {
        let cells = || row.iter().map(unpadded);
        let is_number = |cell| number::parse(cell, true).is_ok();
        cells().all(str::is_empty)
            || (row.as_slice().trim_start().starts_with('#') && !cells().any(is_number))
            || (row.len() == self.names.len()
                && cells().zip(&self.names).all(|(cell, name)| cell.eq_ignore_ascii_case(name)))
    }
}

/// Where each value stands in a row.
struct Columns<'a> {
    header: &'a Header,
    id: usize,
    lower: usize,
    upper: usize,
    size: usize,
    alignment: Option<usize>,
}

impl Columns<'_> {
    fn ignored(&self) -> Vec<String> {
        let is_read = |i: usize| {
            [self.id, self.lower, self.upper, self.size].contains(&i) || self.alignment == Some(i)
        };
        let names = self.header.names.iter().enumerate();
        names.filter(|(i, name)| !is_read(*i) && !name.is_empty()).map(|(_, n)| quoted(n)).collect()
    }

    /// Adds the row's lifetime to `table`, and returns its id.
    fn add<'r>(&self, row: &'r StringRecord, table: &mut Table) -> Result<&'r str, String> {
        let names = &self.header.names;
        let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if let Some(extra) = row.iter().skip(width).map(unpadded).find(|cell| !cell.is_empty()) {
            let (extra, delimiter) = (quoted(extra), char::from(self.header.delimiter));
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
            number::parse(cell, self.header.delimiter == b',')
                .map_err(|cause| format!("{} {} {cause}", names[column], quoted(cell)))
        };

        let id = required(self.id)?;
        if id.contains(char::REPLACEMENT_CHARACTER) {
            return Err(format!("the id {} is not UTF-8: save the file as CSV UTF-8", quoted(id)));
        }
        let (steps, size) = (number(self.lower)?..number(self.upper)?, number(self.size)?);
        let alignment = self.alignment.filter(|&i| cell(i).is_some()).map_or(Ok(1), number)?;
        let says_total = || ["total", "sum"].iter().any(|word| id.to_lowercase().contains(word));
        if table.ids.len() > 1 && table.sums == (steps.end, size) && says_total() {
            let id = quoted(id);
            return Err(format!(
                "{id} adds up the rows above: remove it, or rename it if it is a buffer"
            ));
        }
        table.sums = (table.sums.0.wrapping_add(steps.end), table.sums.1.wrapping_add(size));
        table.lifetimes.add(steps, size, alignment).map_err(|error| error.to_string())?;
        Ok(id)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::plan::text;

    const SAMPLE: &str =
        "Title\nid,lower,upper,size,alignment\na,0,2,100,\n\"é\",1,3,\"1,024\",64\n";
    #[rustfmt::skip]
    const SPLINTERS: &[&[u8]] = &[
        b"", b",", b";", b"\t", b"\"", b"\n", b"\r", b" ", b"#", b".", b"-", b"e", b"0", b"\0",
        b"\xff\xfe", b"\xef\xbb\xbf", b"\xc3", b"id", b"size", b"18446744073709551615",
        b"4611686018427380000", b"c,0,9,7,3\n",
    ];

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 5000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_damaged_file_gives_a_plan_or_a_short_message(
            edits in prop::collection::vec((any::<Index>(), 0..3usize, select(SPLINTERS)), 0..6),
        ) {
            let mut bytes = SAMPLE.as_bytes().to_vec();
            for (at, removed, inserted) in edits {
                let at = at.index(bytes.len() + 1);
                bytes.splice(at..bytes.len().min(at + removed), inserted.iter().copied());
            }
            let Ok(text) = text::decode(&bytes) else { return Ok(()) };
            match parse(Path::new("f.csv"), &text) {
                Ok(table) => {
                    let plan = table.lifetimes.solve(Duration::from_millis(10)).unwrap();
                    prop_assert_eq!(plan.offsets().len(), table.ids.len());
                }
                Err(error) => {
                    let message = error.to_string();
                    prop_assert_eq!(error.exit_code(), 2);
                    prop_assert!(message.starts_with("f.csv:") && !message.contains('\n'));
                    prop_assert!(message.len() < 500, "{message}");
                }
            }
        }
    }
}
