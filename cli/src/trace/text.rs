//! vmpool's own trace format: `a ID BYTES STREAM` and `f ID`.

use super::{Builder, number, quote};

/// Refuses a `# vmpool trace N` comment of a version that this reader does not know.
pub fn check_version(comment: &[u8]) -> Result<(), String> {
    let Some(rest) = comment.strip_prefix(b"vmpool trace ") else { return Ok(()) };
    match String::from_utf8_lossy(rest).split_whitespace().next() {
        Some(version) if version != "1" && version.starts_with(|c: char| c.is_ascii_digit()) => {
            Err(format!(
                "trace format {} is not one that this vmpool reads: it knows format 1, so upgrade it",
                quote(version)
            ))
        }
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
        [Some("f" | "F"), Some(id), None, ..] => trace.free(number("id", id)?),
        _ => Err(format!("expected `a ID BYTES STREAM` or `f ID`, found {}", quote(line))),
    }
}
