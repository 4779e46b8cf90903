//! The flags that `vmpool run` and `python -m vmpool` have in common, and the settings that they make.

use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};
use std::{env, io, process};

use serde_json::{Value, json};
use vmpool_cli::error::{Error, Result};
use vmpool_settings::RunSettings;

use super::size::{Card, Size};

#[derive(clap::Args)]
pub struct Flags {
    /// The most that each process may have of each card
    #[arg(long, value_name = "SIZE")]
    limit: Option<Size>,
    /// Memory that the pools leave free on the card
    #[arg(long, value_name = "SIZE")]
    headroom: Option<Size>,
    /// The most host memory that may make up for what the card or the limit lacks
    #[arg(long, value_name = "SIZE")]
    overflow: Option<Size>,
    /// The largest piece of memory to ask the driver for
    #[arg(long, value_name = "SIZE")]
    max_chunk: Option<Size>,
    /// Faster first steps in PyTorch and CuPy, but unsafe with NCCL or other threads: see help(vmpool.install)
    #[arg(long)]
    compact: bool,
    /// When the card is full, trade idle cache with this user's other jobs that use --share
    #[arg(long)]
    share: bool,
    /// Record every allocation and free, for `vmpool replay`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print each pool's figures to standard error when it ends
    #[arg(long)]
    report: bool,
}

/// What the flags come to, with every size in bytes.
pub struct Settings {
    pub run: RunSettings,
    compact: bool,
}

impl Flags {
    pub fn check(self) -> Result<Settings> {
        let mut card = Card::default();
        let limit = card.chunks("--limit", self.limit)?;
        let max_chunk = card.chunks("--max-chunk", self.max_chunk)?;
        let overflow = card.chunks("--overflow", self.overflow.filter(|it| !it.is_zero()))?;
        let headroom = self.headroom.map(|size| card.bytes("--headroom", size)).transpose()?;
        let trace =
            self.trace.map(|path| writable(&path).map_err(|why| Error::in_file(&path, why)));
        let (program, trace) = (process::id(), trace.transpose()?);
        let Self { share, report, compact, .. } = self;
        let run = RunSettings {
            program,
            no_pool: false,
            limit,
            headroom,
            max_chunk,
            overflow,
            share,
            trace,
            report,
        };
        Ok(Settings { run, compact })
    }
}

impl Settings {
    /// What `vmpool._inherit` reads. `is_run` says that the preloaded library has a pool too, which
    /// then has the trace's own name.
    pub fn for_python(&self, is_run: bool) -> Value {
        let RunSettings { program, limit, headroom, max_chunk, overflow, share, report, .. } =
            self.run;
        let trace = self.run.trace.as_deref().map(|path| match path.extension() {
            _ if !is_run => path.to_owned(),
            Some(extension) => path.with_extension(format!("python.{}", extension.display())),
            None => path.with_extension("python"),
        });
        let settings = json!({
            "limit": limit.unwrap_or(0),
            "headroom": headroom.unwrap_or(0),
            "max_chunk": max_chunk.unwrap_or(0),
            "overflow": overflow.unwrap_or(0),
            "trace": trace.as_deref().map(Path::to_string_lossy),
            "compact": self.compact,
            "share": share,
        });
        json!({ "process": program, "is_run": is_run, "report": report, "settings": settings })
    }
}

/// The absolute path, since the program may change its folder. Children write files beside it.
fn writable(path: &Path) -> io::Result<PathBuf> {
    let path = path::absolute(path)?;
    let text = path.to_string_lossy();
    if env::var("WORLD_SIZE").is_ok_and(|ranks| ranks != "1") && !text.contains("{rank}") {
        return Err(io::Error::other(
            "the name must contain {rank}, since there are several ranks",
        ));
    }
    let first = RunSettings::fill_in(&path, 0);
    if first.is_dir() || first.as_os_str().as_bytes().ends_with(b"/") {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    tempfile::tempfile_in(first.parent().unwrap_or(&first))?;
    Ok(path)
}
