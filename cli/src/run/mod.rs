//! `vmpool run`: becomes another program, with hooks for PyTorch and CuPy, and the library of
//! `crates/preload` for everything else.

mod flags;
mod launch;
mod library;
pub mod python;
mod sigpipe;
mod size;

use std::env;
use std::ffi::OsString;
use std::process::Command;

use vmpool_cli::error::Result;

#[derive(clap::Args)]
#[command(version, display_name = "vmpool", after_help = launch::EPILOGUE)]
pub struct Args {
    #[command(flatten)]
    flags: flags::Flags,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the program could not be started.
pub fn run(Args { flags, command }: Args) -> Result<()> {
    let (settings, files) = (flags.check()?, library::install()?);
    let mut program = Command::new(&command[0]);
    program.args(&command[1..]);
    launch::preload(&mut program, &files.library, &settings.run);
    launch::hook_python(&mut program, &files.startup, &settings.for_python(true));
    // To register a buffer, NCCL asks for the handle of its one chunk, which a block does not have.
    for variable in ["NCCL_LOCAL_REGISTER", "NCCL_GRAPH_REGISTER"] {
        if env::var_os(variable).is_none() {
            program.env(variable, "0");
        }
    }
    Err(launch::become_it(program))
}
