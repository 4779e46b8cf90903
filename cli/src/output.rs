//! Writing to the terminal. Unlike `println!`, nothing here panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::error::{Error, Result};

/// Writes a subcommand's result to standard output, as one JSON document or as text.
pub fn print(result: &(impl Serialize + Display), as_json: bool) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    let written = match as_json {
        true => serde_json::to_writer_pretty(&mut stdout, result)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(stdout)),
        false => write!(stdout, "{result}"),
    };
    match written.and_then(|()| stdout.flush()) {
        // A reader that has seen enough, such as `head`, is no failure.
        Err(why) if why.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::Fault(format!("cannot write to standard output: {why}")))
        }
        _ => Ok(()),
    }
}

/// Writes one line to standard error, if anyone is listening.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{text}");
}
