//! `python -m vmpool`, which hands its arguments to this hidden subcommand.
//!
//! Only PyTorch and CuPy get a pool. The preloaded library is there to give other libraries its cache.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use vmpool_cli::error::{Error, Result};
use vmpool_cli::output;
use vmpool_settings::RunSettings;

use super::flags::Flags;
use super::launch::{self, EPILOGUE};
use super::library;

#[derive(clap::Args)]
#[command(
    version,
    display_name = "vmpool",
    override_usage = "python -m vmpool [OPTIONS] (SCRIPT | -m MODULE | -c CODE | COMMAND) [ARGUMENTS]...",
    after_help = EPILOGUE
)]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
    /// The program is a module
    #[arg(short = 'm', conflicts_with = "is_code")]
    is_module: bool,
    /// The program is Python code
    #[arg(short = 'c')]
    is_code: bool,
    /// A script, or a command such as torchrun, and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true)]
    program: Vec<OsString>,
    #[arg(long, hide = true)]
    interpreter: PathBuf,
    #[arg(long, hide = true)]
    interpreter_flag: Vec<OsString>,
    /// The package's folder with `sitecustomize`.
    #[arg(long, hide = true)]
    startup: PathBuf,
}

/// Returns only if the program could not be started.
pub fn run(args: Args) -> Result<()> {
    let mut program = args.command()?;
    let settings = args.flags.check()?;
    launch::hook_python(&mut program, &args.startup, &settings.for_python(false));
    // Under `vmpool run`, the other libraries keep their pool.
    if RunSettings::from_environment().is_none() {
        let no_pool =
            RunSettings { program: settings.run.program, no_pool: true, ..Default::default() };
        match library::install() {
            Ok(files) => launch::preload(&mut program, &files.library, &no_pool),
            Err(why) => {
                output::note(format_args!("vmpool: other libraries get no second try: {why}"))
            }
        }
    }
    Err(launch::become_it(program))
}

impl Args {
    fn command(&self) -> Result<Command> {
        let advice = "name a script or a command, a module after -m, or code after -c";
        let (name, rest) = self.program.split_first().ok_or(Error::BadInput(advice.into()))?;
        let lead = match (self.is_module, self.is_code) {
            (true, _) => Some("-m"),
            (_, true) => Some("-c"),
            _ => (name.len() > 1 && name.as_bytes().starts_with(b"-")).then_some("--"),
        };
        let mut command = match self.installed(name.as_ref()).filter(|_| lead.is_none()) {
            Some(path) => Command::new(path),
            None => {
                let mut python = Command::new(&self.interpreter);
                python.args(&self.interpreter_flag).args(lead).arg(name);
                python
            }
        };
        command.args(rest);
        Ok(command)
    }

    /// The command of this name, unless it names a script. The interpreter's own come first, so its
    /// environment need not be active.
    fn installed(&self, name: &Path) -> Option<PathBuf> {
        let is_script = name.exists() && (!name.is_dir() || name.join("__main__.py").exists());
        if is_script || name.components().count() != 1 {
            return None;
        }
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = self.interpreter.parent().map(Path::to_owned).into_iter();
        folders.chain(env::split_paths(&path)).map(|it| it.join(name)).find(|it| it.is_file())
    }
}
