//! `vmpool run`: becomes another program, with the library of `crates/preload` between it and the driver.

mod library;
mod sigpipe;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{self, Command};
use std::{env, io};

use vmpool_cli::error::{Error, Result};
use vmpool_cli::size::parse_limit;
use vmpool_settings::RunSettings;

#[derive(clap::Args)]
#[command(after_help = "Once the program has started, the exit code is its own.")]
pub struct Args {
    /// The most that each pool may hold, such as 8GiB; each context has one
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    limit: Option<usize>,
    /// The most host memory that may make up for what the card or the limit lacks
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    overflow: Option<usize>,
    /// Trade idle cache with this user's other pools that share, when the card is full
    #[arg(long)]
    share: bool,
    /// Record every allocation and free, for `vmpool replay`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print each pool's figures to standard error when it ends
    #[arg(long)]
    report: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the program could not be started.
pub fn run(args: Args) -> Result<()> {
    let Args { limit, overflow, share, trace, report, command } = args;
    let trace = trace.map(|path| writable(&path).map_err(|why| Error::in_file(&path, why)));
    let (program, trace) = (process::id(), trace.transpose()?);
    let settings =
        RunSettings { program, limit, overflow, share, trace, report, ..Default::default() };

    let mut program = Command::new(&command[0]);
    program.args(&command[1..]).env("LD_PRELOAD", preloads_with(&library::install()?));
    // A program that links AddressSanitizer would refuse to start after our library.
    let mut options = OsString::from("verify_asan_link_order=0:");
    options.extend(env::var_os("ASAN_OPTIONS"));
    program.env("ASAN_OPTIONS", options);
    for (variable, value) in settings.to_environment() {
        match value {
            Some(value) => program.env(variable, value),
            None => program.env_remove(variable),
        };
    }
    sigpipe::hand_on(&mut program);
    Err(Error::BadInput(format!("cannot run {}: {}", command[0].display(), program.exec())))
}

/// The absolute path, since the program may change its folder. Children write files beside it.
fn writable(path: &Path) -> io::Result<PathBuf> {
    let path = path::absolute(path)?;
    if path.is_dir() || path.as_os_str().as_bytes().ends_with(b"/") {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    tempfile::tempfile_in(path.parent().unwrap_or(&path))?;
    Ok(path)
}

/// The user's libraries stay first, as a sanitizer's must. That of an outer `vmpool run` goes.
fn preloads_with(library: &Path) -> OsString {
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut list = OsString::new();
    for name in inherited.as_bytes().split(|byte| library::SEPARATORS.contains(byte)) {
        let path = Path::new(OsStr::from_bytes(name));
        if !name.is_empty() && !library::is_one(path) {
            list.extend([path.as_os_str(), ":".as_ref()]);
        }
    }
    list.push(library);
    list
}
