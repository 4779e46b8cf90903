//! Writes out the preloaded library and Python's start-up files, which the command carries inside itself.
//!
//! They stay, since a child may start long after the program has ended. Their names have a checksum
//! of their bytes, so several versions of the command can share the folder.

use std::env;
use std::ffi::CString;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use flate2::Crc;
use tempfile::NamedTempFile;
use vmpool_cli::error::{Error, Result};

/// Built by build.rs. It is empty on a target that the library does not support.
static LIBRARY: &[u8] = include_bytes!(env!("PRELOAD_LIBRARY"));

/// What each Python runs as it starts. Both are links to the Python package's files.
const STARTUP: [(&str, &[u8]); 2] = [
    ("sitecustomize.py", include_bytes!("startup/sitecustomize.py")),
    ("_vmpool_import_hook.py", include_bytes!("startup/_vmpool_import_hook.py")),
];

const PREFIX: &str = "libvmpool_preload-";

/// What ends a name in `LD_PRELOAD`, which has no way to quote.
pub const SEPARATORS: &[u8] = b": ";

pub struct Files {
    pub library: PathBuf,
    /// The folder for `PYTHONPATH`.
    pub startup: PathBuf,
}

/// Writes them to the user's cache, or else to the temporary folder.
pub fn install() -> Result<Files> {
    if LIBRARY.is_empty() {
        return Err(Error::Fault("`run` needs a build for glibc, on x86-64 or 64-bit Arm".into()));
    }
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let temporary = env::temp_dir().join(format!("vmpool-{}", user()));
    let mut reasons = String::new();
    for folder in cache.map(|it| it.join("vmpool/run")).into_iter().chain([temporary]) {
        match install_in(&folder) {
            Ok(files) => return Ok(files),
            Err(why) => reasons += &format!("{}: {why}; ", folder.display()),
        }
    }
    let advice = "set XDG_CACHE_HOME to a folder of your own";
    Err(Error::Fault(format!("cannot write the library to preload: {reasons}{advice}")))
}

/// Whether `path` is such a file, of any version.
pub fn is_one(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes()))
}

fn install_in(folder: &Path) -> io::Result<Files> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let folder = folder.canonicalize()?;
    if folder.as_os_str().as_bytes().iter().any(|byte| SEPARATORS.contains(byte)) {
        return Err(io::Error::other("LD_PRELOAD cannot name a path with a space or a colon"));
    }
    check_private(&folder)?;
    let library = folder.join(format!("{PREFIX}{:08x}.so", checksum([LIBRARY])));
    keep_whole(&library, LIBRARY)?;
    let name = CString::new(library.as_os_str().as_bytes())?;
    // SAFETY: the name is a C string.
    if unsafe { libc::access(name.as_ptr(), libc::X_OK) } != 0 {
        return Err(io::Error::other("no code may run from there"));
    }
    let startup = folder.join(format!("python-{:08x}", checksum(STARTUP.map(|it| it.1))));
    DirBuilder::new().recursive(true).mode(0o755).create(&startup)?;
    STARTUP.iter().try_for_each(|(name, bytes)| keep_whole(&startup.join(name), bytes))?;
    Ok(Files { library, startup })
}

fn checksum<const N: usize>(files: [&[u8]; N]) -> u32 {
    let mut checksum = Crc::new();
    files.iter().for_each(|bytes| checksum.update(bytes));
    checksum.sum()
}

/// Writes the file unless it is right. It is renamed into place, so no other process sees half of it.
fn keep_whole(path: &Path, contents: &[u8]) -> io::Result<()> {
    if !fs::read(path).is_ok_and(|bytes| bytes == contents) {
        let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(contents)?;
        file.as_file().set_permissions(Permissions::from_mode(0o755))?;
        file.persist(path)?;
    }
    Ok(())
}

/// Whoever else can write to the folder, or replace one above it, could run code as this user.
fn check_private(folder: &Path) -> io::Result<()> {
    // In a container, root's files may have another owner.
    let trusted = [user(), fs::metadata("/")?.uid()];
    for path in folder.ancestors() {
        let metadata = fs::metadata(path)?;
        let is_sticky = path != folder && metadata.mode() & libc::S_ISVTX != 0;
        if !trusted.contains(&metadata.uid()) || (metadata.mode() & 0o022 != 0 && !is_sticky) {
            return Err(io::Error::other(format!("other users can write to {}", path.display())));
        }
    }
    Ok(())
}

fn user() -> u32 {
    // SAFETY: it takes no argument and cannot fail.
    unsafe { libc::geteuid() }
}
