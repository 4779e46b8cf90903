//! Builds the C programs, and runs the command where they and the imitation driver are found.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use tempfile::TempDir;

use crate::common::{Desk, succeed};

/// The programs, and the driver under the name of a real one.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("run");
    fs::create_dir_all(&target).unwrap();
    // Built apart and then moved, since another process may be running the same tests.
    let scratch = TempDir::new_in(&target).unwrap();
    let driver = env::current_exe().unwrap().with_file_name("libimitation_driver.so");
    fs::copy(driver, scratch.path().join("libcuda.so.1")).unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/run");
    let linked = "linked.c cache.c libraries.c processes.c transfers.c waits.c";
    for (sources, flags) in [
        (linked, "-o linked -rdynamic -pthread -l:libcuda.so.1"),
        ("libraries.c", "-o libucp-old.so -shared -DSTAND_IN=17"),
        ("libraries.c", "-o libucp-new.so -shared -DSTAND_IN=18"),
        ("job.c", "-o job -l:libcuda.so.1"),
        ("opened.c", "-o opened"),
        ("scopes.c", "-o libfirst.so -shared -DLINK=1"),
        ("scopes.c", "-o libsecond.so -shared -DLINK=2"),
        ("scopes.c", "-o libplugin.so -shared -DPLUGIN"),
        ("scopes.c", "-o scopes -Wl,--no-as-needed -lfirst -lsecond"),
    ] {
        notes(
            Command::new("cc")
                .current_dir(&scratch)
                .args(sources.split(' ').map(|source| folder.join(source)))
                .args(["-Wall", "-Wextra", "-Werror", "-fPIC", "-L."])
                .args(flags.split(' '))
                .arg("-ldl"),
        );
    }
    for name in ["libnccl.so.2", "libuct_cuda.so.0"] {
        fs::copy(scratch.path().join("libucp-new.so"), scratch.path().join(name)).unwrap();
    }
    for file in fs::read_dir(&scratch).unwrap().map(Result::unwrap) {
        fs::rename(file.path(), target.join(file.file_name())).unwrap();
    }
    target
});

/// `vmpool run` with these arguments, on two imitation devices.
pub fn run(desk: &Desk, arguments: &[&str]) -> Command {
    let mut command = desk.command(&[&["run"], arguments].concat());
    command.env("PATH", format!("{}:{}", BUILT.display(), env::var("PATH").unwrap()));
    command.env("LD_LIBRARY_PATH", &*BUILT).env("XDG_CACHE_HOME", desk.path("cache"));
    command.env("IMITATION_DEVICES", "2").env_remove("CUDA_VISIBLE_DEVICES");
    command
}

/// Standard error of a command that must succeed.
#[track_caller]
pub fn notes(command: &mut Command) -> String {
    succeed(command).1
}
