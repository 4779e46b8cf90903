//! The flags of `vmpool run`, and the variables that carry them to the program and its children.
//!
//! A new flag is a field, and a line in each of the two functions.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, process};

/// The library does nothing in a process that lacks this variable.
const PROGRAM: &str = "VMPOOL_RUN";
const NO_POOL: &str = "VMPOOL_RUN_NO_POOL";
const LIMIT: &str = "VMPOOL_RUN_LIMIT";
const HEADROOM: &str = "VMPOOL_RUN_HEADROOM";
const MAX_CHUNK: &str = "VMPOOL_RUN_MAX_CHUNK";
const OVERFLOW: &str = "VMPOOL_RUN_OVERFLOW";
const SHARE: &str = "VMPOOL_RUN_SHARE";
const TRACE: &str = "VMPOOL_RUN_TRACE";
const REPORT: &str = "VMPOOL_RUN_REPORT";

/// What the command tells the library that it preloads.
#[derive(Default)]
pub struct RunSettings {
    /// The ID of the process that the command became.
    pub program: u32,
    /// Whether allocations stay the driver's, as they do under `python -m vmpool`.
    pub no_pool: bool,
    /// The most bytes that each process may have of each device.
    pub limit: Option<usize>,
    /// The bytes that each pool leaves free on its card.
    pub headroom: Option<usize>,
    /// The largest chunk that a pool asks the driver for.
    pub max_chunk: Option<usize>,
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
        let size = |bytes: Option<usize>| bytes.map(|bytes| bytes.to_string().into());
        vec![
            (PROGRAM, Some(self.program.to_string().into())),
            (NO_POOL, self.no_pool.then(|| "1".into())),
            (LIMIT, size(self.limit)),
            (HEADROOM, size(self.headroom)),
            (MAX_CHUNK, size(self.max_chunk)),
            (OVERFLOW, size(self.overflow)),
            (SHARE, self.share.then(|| "1".into())),
            (TRACE, self.trace.clone().map(OsString::from)),
            (REPORT, self.report.then(|| "1".into())),
        ]
    }

    /// The path of a trace, with this device and this process's rank for `{device}` and `{rank}`.
    pub fn fill_in(trace: &Path, device: i32) -> PathBuf {
        let rank = env::var("RANK").unwrap_or_else(|_| "0".into());
        let fill =
            |text: &str| text.replace("{device}", &device.to_string()).replace("{rank}", &rank);
        trace.to_str().map_or_else(|| trace.into(), |text| fill(text).into())
    }

    /// Where this process records the trace of a pool, if `earlier` others have come before it on
    /// the device: `run.trace`, or at most `run.pid42.device1.context2.trace`.
    pub fn trace_path(&self, device: i32, earlier: usize) -> Option<PathBuf> {
        let pattern = self.trace.as_deref()?;
        let path = Self::fill_in(pattern, device);
        let mut name = path.file_stem().unwrap_or_default().to_owned();
        if process::id() != self.program {
            name.push(format!(".pid{}", process::id()));
        }
        if device != 0 && !pattern.to_string_lossy().contains("{device}") {
            name.push(format!(".device{device}"));
        }
        if earlier > 0 {
            name.push(format!(".context{}", earlier + 1));
        }
        if let Some(extension) = path.extension() {
            name.push(".");
            name.push(extension);
        }
        Some(path.with_file_name(name))
    }

    /// `None` in a process that is not under `vmpool run`.
    pub fn from_environment() -> Option<Self> {
        Some(Self {
            program: number(PROGRAM)?,
            no_pool: env::var_os(NO_POOL).is_some(),
            limit: number(LIMIT),
            headroom: number(HEADROOM),
            max_chunk: number(MAX_CHUNK),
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
