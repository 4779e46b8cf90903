//! Sets up a program's environment, and becomes that program.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use vmpool_cli::error::Error;
use vmpool_settings::RunSettings;

use super::{library, sigpipe};

pub const EPILOGUE: &str =
    "A size is bytes, a form such as 8GiB, or a percentage of the card such as 50%.
Once the program has started, the exit code is its own.";

/// Puts the library of `crates/preload` between the program and the driver.
pub fn preload(program: &mut Command, library: &Path, settings: &RunSettings) {
    program.env("LD_PRELOAD", preloads_with(library));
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
}

/// Has every Python under the program run the `sitecustomize` in `startup`, which waits for PyTorch
/// or CuPy to be imported.
pub fn hook_python(program: &mut Command, startup: &Path, settings: &Value) {
    let mut path = OsString::from(startup);
    if let Some(inherited) = env::var_os("PYTHONPATH").filter(|it| !it.is_empty()) {
        path.extend([":".into(), inherited]);
    }
    program.env("PYTHONPATH", path).env("VMPOOL_LAUNCH", settings.to_string());
}

/// Returns only if the program could not be started.
pub fn become_it(mut program: Command) -> Error {
    sigpipe::hand_on(&mut program);
    let why = program.exec();
    let name = Path::new(program.get_program());
    let is_only_here = name.is_file() && !name.as_os_str().as_bytes().contains(&b'/');
    let advice = match is_only_here {
        true => "; for the file in this folder, put ./ or its interpreter before the name",
        false => "",
    };
    Error::BadInput(format!("cannot run {}: {why}{advice}", name.display()))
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
