//! Finds out whether a text is a vmpool trace or an RMM log, and hands each line to that format.

use std::io::Read;
use std::path::Path;

use super::builder::Builder;
use super::lines::Lines;
use super::ops::Trace;
use super::{rmm, text};
use crate::error::Result;
use crate::input::header::MAX_TITLE_LINES;

pub fn read(path: &Path, input: impl Read) -> Result<Trace> {
    let (mut lines, mut trace) = (Lines::new(path, input), Builder::default());
    if !lines.advance(0)? {
        return Ok(Trace::default());
    }
    // If the first line is no operation, the file can only be a log.
    trace.set_line(lines.number);
    let first = text::operation(&lines.content, &mut trace);
    let mut log = first.err().map(|why| find_log(&mut lines, &why)).transpose()?;

    let mut notes = Vec::new();
    while lines.advance(trace.ops())? {
        trace.set_line(lines.number);
        // A program that is killed can leave half a line. All before it is still good.
        let (line, is_last) = (&lines.content, !lines.has_ending);
        let is_whole = match &mut log {
            Some(log) => match is_last && log.is_cut(line) {
                true => Ok(false),
                false => log.row(line, &mut trace).map(|()| true),
            },
            None => match text::operation(line, &mut trace) {
                Err(_) if is_last && text::could_go_on(line, &trace) => Ok(false),
                added => added.map(|()| true),
            },
        };
        if !is_whole.map_err(|why| lines.fault(why))? {
            notes.push(format!("left out line {}, which is cut short", lines.number));
        }
    }
    notes.extend(log.iter().flat_map(rmm::Log::notes));
    Ok(Trace { notes, ..trace.finish() })
}

/// Moves past any titles to an RMM log's header. With none, the error names the first header that
/// lacks a column, or else says why the current line is `not_an_operation`.
fn find_log(lines: &mut Lines<'_, impl Read>, not_an_operation: &str) -> Result<rmm::Log> {
    let neither = lines.fault(format_args!("{not_an_operation}; {}", rmm::NEEDS_HEADER));
    let mut near_miss = None;
    lines.split_comment = rmm::split_comment;
    for _ in 0..MAX_TITLE_LINES {
        match rmm::Log::from_header(&lines.content) {
            Some(Ok(log)) => return Ok(log),
            Some(Err(why)) => near_miss = near_miss.or(Some(lines.fault(why))),
            None => {}
        }
        if !lines.advance(0)? {
            break;
        }
    }
    Err(near_miss.unwrap_or(neither))
}
