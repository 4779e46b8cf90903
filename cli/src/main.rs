//! The `vmpool` command: reads the arguments, runs a subcommand and sets the exit code.

mod allocator;
mod bench;
mod card;
mod control;
mod grid;
mod info;
mod picture;
mod plan;
mod player;
mod progress;
mod replay;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use vmpool_cli::output;

const EXIT_CODES: &str =
    "Exit codes: 0 success, 1 out of memory, 2 bad input, 3 any other failure.";

/// Joins files of `help/` into the text that `--help` adds after the flags.
macro_rules! details {
    ($first:literal $(, $more:literal)*) => {
        concat!(include_str!($first) $(, "\n", include_str!($more))*).trim_end()
    };
}

/// Run CUDA programs on a pool and watch them, replay traces, compare GPU allocators and plan memory.
#[derive(Parser)]
#[command(name = "vmpool", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Play a trace or a PyTorch snapshot through a pool, and report memory and time.
    #[command(after_long_help = details!("help/replay.txt", "help/replaying.txt"))]
    Replay(replay::Args),
    /// Compare vmpool with the driver's allocators on fragmentation scenarios and traces.
    #[command(after_long_help = details!("help/bench.txt", "help/replaying.txt"))]
    Bench(bench::Args),
    /// Give offsets to buffers whose lifetimes are known, in as few bytes as possible.
    Plan(plan::Args),
    /// Show what a GPU can do and where its memory is, or why there is no usable driver.
    #[command(after_long_help = details!("help/info.txt"))]
    Info(info::Args),
    /// Run any CUDA program, unchanged, with its allocations served by a pool.
    Run(run::Args),
    /// Run a Python program and its children with vmpool under PyTorch and CuPy.
    #[command(hide = true)]
    Python(run::python::Args),
    /// List this user's running pools, and refresh the list in a terminal.
    #[command(after_long_help = details!("help/top.txt"))]
    Top(control::top::Args),
    /// Make a running process give its cached memory back to the card.
    #[command(after_long_help = details!("help/trim.txt", "help/orders.txt"))]
    Trim(control::orders::Target),
    /// Change the most that a running process's pools may hold.
    #[command(after_long_help = details!("help/limit.txt", "help/orders.txt"))]
    Limit(control::orders::LimitArgs),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Replay(args) => replay::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Plan(args) => plan::run(args),
        Command::Info(args) => info::run(&args),
        Command::Run(args) => run::run(args),
        Command::Python(args) => run::python::run(args),
        Command::Top(args) => control::top::run(&args),
        Command::Trim(args) => control::orders::trim(&args),
        Command::Limit(args) => control::orders::limit(&args),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    output::note(format_args!("error: {error}"));
    ExitCode::from(error.exit_code())
}
