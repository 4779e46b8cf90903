//! Writing to the terminal. Unlike `println!`, nothing here panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::error::{Error, Result};

/// Writes `text` to standard output, adding no newline.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    write!(stdout, "{text}").and_then(|()| stdout.flush()).map_err(Error::Stdout)
}

/// Writes `value` to standard output as one JSON document.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    let json = serde_json::to_string_pretty(value).map_err(|error| Error::Stdout(error.into()))?;
    print(format_args!("{json}\n"))
}

/// Writes one line to standard error, if anyone is listening.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{text}");
}
