//! The flags of `vmpool run`, and the variables that carry them to the program and its children.
//!
//! A new flag is a field, and a line in each of the two functions.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

/// The library does nothing in a process that lacks this variable.
const PROGRAM: &str = "VMPOOL_RUN";
const LIMIT: &str = "VMPOOL_RUN_LIMIT";
const OVERFLOW: &str = "VMPOOL_RUN_OVERFLOW";
const SHARE: &str = "VMPOOL_RUN_SHARE";
const TRACE: &str = "VMPOOL_RUN_TRACE";
const REPORT: &str = "VMPOOL_RUN_REPORT";

/// What the command tells the library that it preloads.
pub struct RunSettings {
    /// The ID of the process that the command became.
    pub program: u32,
    /// The most bytes that each pool may hold.
    pub limit: Option<usize>,
    /// The most bytes of host memory that each pool may use.
    pub overflow: Option<usize>,
    /// Whether each pool shares its cache with those of other processes.
    pub share: bool,
    /// The absolute path of the trace to record.
    pub trace: Option<PathBuf>,
    /// Whether each pool prints its statistics when it ends.
    pub report: bool,
}

impl RunSettings {
    /// Every variable, with `None` for one that must not be set.
    pub fn to_environment(&self) -> Vec<(&'static str, Option<OsString>)> {
        vec![
            (PROGRAM, Some(self.program.to_string().into())),
            (LIMIT, self.limit.map(|bytes| bytes.to_string().into())),
            (OVERFLOW, self.overflow.map(|bytes| bytes.to_string().into())),
            (SHARE, self.share.then(|| "1".into())),
            (TRACE, self.trace.clone().map(OsString::from)),
            (REPORT, self.report.then(|| "1".into())),
        ]
    }

    /// `None` in a process that is not under `vmpool run`.
    pub fn from_environment() -> Option<Self> {
        Some(Self {
            program: number(PROGRAM)?,
            limit: number(LIMIT),
            overflow: number(OVERFLOW),
            share: env::var_os(SHARE).is_some(),
            trace: env::var_os(TRACE).map(PathBuf::from),
            report: env::var_os(REPORT).is_some(),
        })
    }
}

fn number<T: FromStr>(variable: &str) -> Option<T> {
    env::var(variable).ok()?.parse().ok()
}
