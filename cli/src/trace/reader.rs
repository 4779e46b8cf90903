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
        let added = match &mut log {
            None => text::operation(&lines.content, &mut trace),
            Some(log) => log.row(&lines.content, &mut trace),
        };
        let Err(why) = added else { continue };
        // A program that is killed can leave half a line. All before it is still good.
        let is_cut = !lines.has_ending
            && match &mut log {
                None => text::could_go_on(&lines.content, &trace),
                Some(log) => log.could_go_on(&lines.content),
            };
        if !is_cut {
            return Err(lines.fault(why));
        }
        notes.push(format!("left out line {}, which is cut short", lines.number));
        break;
    }
    if let Some(count @ 1..) = log.map(|log| log.older_frees) {
        notes.push(format!("left out frees of blocks allocated before the log began: {count}"));
    }
    Ok(Trace { notes, ..trace.finish() })
}

/// Moves past any titles to an RMM log's header. With none, the error names the first header that
/// lacks a column, or else says why the current line is `not_an_operation`.
fn find_log(lines: &mut Lines<'_, impl Read>, not_an_operation: &str) -> Result<rmm::Log> {
    let neither = lines.fault(format_args!("{not_an_operation}; {}", rmm::NEEDS_HEADER));
    let mut near_miss = None;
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
