//! Why a command failed, and the exit code that says so.

use std::fmt::Display;
use std::path::Path;

/// What every subcommand returns.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, sorted by what the user can do about it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The work does not fit in the limit or on the card.
    #[error("{0}")]
    OutOfMemory(String),
    /// An argument or a file is wrong.
    #[error("{0}")]
    BadInput(String),
    /// The driver or the system failed, or memory did not hold what was written to it.
    #[error("{0}")]
    Fault(String),
}

impl Error {
    /// A fault in a file as a whole: `FILE: cause`.
    pub fn in_file(path: &Path, cause: impl Display) -> Self {
        Self::BadInput(format!("{}: {cause}", path.display()))
    }

    /// A fault on one line of a file: `FILE:LINE: cause`.
    pub fn at_line(path: &Path, line: u64, cause: impl Display) -> Self {
        Self::BadInput(format!("{}:{line}: {cause}", path.display()))
    }

    /// Puts `place` in front of the message.
    #[cold]
    pub fn at(mut self, place: &str) -> Self {
        let (Self::OutOfMemory(cause) | Self::BadInput(cause) | Self::Fault(cause)) = &mut self;
        *cause = format!("{place}: {cause}");
        self
    }

    /// The process's exit code.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::OutOfMemory(_) => 1,
            Self::BadInput(_) => 2,
            Self::Fault(_) => 3,
        }
    }
}

impl From<vmpool::Error> for Error {
    fn from(error: vmpool::Error) -> Self {
        let message = error.to_string();
        match error.kind() {
            _ if error.is_out_of_memory() => Self::OutOfMemory(message),
            vmpool::ErrorKind::InvalidRequest => Self::BadInput(message),
            _ => Self::Fault(message),
        }
    }
}
