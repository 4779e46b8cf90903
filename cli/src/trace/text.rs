//! vmpool's own trace format: `a ID BYTES STREAM`, `u ID STREAM`, `f ID` and `t`.

use super::builder::Builder;
use crate::input::quote;

const OPERATIONS: &str = "`a ID BYTES STREAM`, `u ID STREAM`, `f ID` or `t`";

pub fn split_comment(line: &str) -> Option<(&str, &str)> {
    line.split_once('#')
}

/// Refuses a `# vmpool trace N` comment of a version that this reader does not know.
pub fn check_version(comment: &str) -> Result<(), String> {
    let comment = comment.trim_ascii().to_ascii_lowercase();
    let Some(rest) = comment.strip_prefix("vmpool trace ") else { return Ok(()) };
    match rest.split_whitespace().next() {
        Some("1" | "2" | "3") => Ok(()),
        Some(version) if version.starts_with(|c: char| c.is_ascii_digit()) => Err(format!(
            "trace format {} is not one that this vmpool reads: it knows 1 to 3, so upgrade it",
            quote(version)
        )),
        _ => Ok(()),
    }
}

/// Adds the operation on one line, from which any comment has been removed.
pub fn operation(line: &str, trace: &mut Builder) -> Result<(), String> {
    let mut fields = line.split_whitespace();
    match std::array::from_fn(|_| fields.next()) {
        [Some("a" | "A"), Some(id), Some(bytes), Some(stream), None] => {
            trace.alloc(number("id", id)?, number("size", bytes)?, number("stream", stream)?)
        }
        [Some("u" | "U"), Some(id), Some(stream), None, _] => {
            trace.record_use(number("id", id)?, number("stream", stream)?)
        }
        [Some("f" | "F"), Some(id), None, ..] => trace.free(number("id", id)?),
        [Some("t" | "T"), None, ..] => trace.trim(),
        _ => Err(format!("expected {OPERATIONS}, found {}", quote(line.trim()))),
    }
}

/// Whether more text could make an operation of `line`, with its numbers in decimal.
pub fn could_go_on(line: &str, trace: &Builder) -> bool {
    match line.to_ascii_lowercase().split_whitespace().collect::<Vec<_>>()[..] {
        ["a", ref numbers @ ..] => {
            numbers.len() < 3 && numbers.iter().all(|field| field.parse::<u64>().is_ok())
        }
        ["f" | "u"] => true,
        ["f" | "u", start] => trace.live_ids().any(|id| id.to_string().starts_with(start)),
        _ => false,
    }
}

/// Parses a field that is decimal, or hexadecimal after `0x`.
pub fn number(what: &str, field: &str) -> Result<u64, String> {
    match field.strip_prefix("0x").or_else(|| field.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => field.parse(),
    }
    .map_err(|_| format!("the {what} {} is not a whole number from 0 to 2^64 - 1", quote(field)))
}
