//! Builds the library that `vmpool run` preloads, and names its file in `PRELOAD_LIBRARY`.
//!
//! The command embeds that file, because `cargo install` installs only programs. Stable cargo does
//! not tell a package where a dependency's shared library is, so this script runs cargo itself.
//!
//! To embed a library that is already built, put its absolute path in `VMPOOL_PRELOAD_LIBRARY`.
//! `cargo package` needs that while this version of `vmpool-preload` is in no registry.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-env-changed=VMPOOL_PRELOAD_LIBRARY");
    let library = match env::var_os("VMPOOL_PRELOAD_LIBRARY") {
        Some(path) => path.into(),
        // Clippy links no program, so it has no use for the library.
        None if cfg!(clippy) || !is_supported()? => {
            fs::write(out.join("empty"), "")?;
            out.join("empty")
        }
        None => build(&out)?,
    };
    println!("cargo::rustc-env=PRELOAD_LIBRARY={}", library.display());
    Ok(())
}

/// Whether the target is one for which Cargo.toml has the dependency.
fn is_supported() -> Result<bool> {
    let architecture = env::var("CARGO_CFG_TARGET_ARCH")?;
    Ok(env::var("CARGO_CFG_TARGET_ENV")? == "gnu" && matches!(&*architecture, "x86_64" | "aarch64"))
}

/// Builds the library under `out`, since the cargo that runs this script has locked its own folders.
fn build(out: &Path) -> Result<PathBuf> {
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--package", "vmpool-preload", "--target", &target]);
    cargo.env("CARGO_TARGET_DIR", out).env("CARGO_BUILD_BUILD_DIR", out);
    match &*profile {
        "release" => cargo.arg("--release"),
        // The workspace optimises this package for its long tests, which here would only take time.
        _ => cargo.args(["--config", "profile.dev.package.vmpool.opt-level=0"]),
    };
    if !cargo.status()?.success() {
        return Err("cannot build vmpool-preload: see cargo's messages above".into());
    }
    let library = out.join(target).join(profile).join("libvmpool_preload.so");
    rerun_if_sources_change(&library)?;
    Ok(library)
}

/// Cargo lists the sources beside the library, as a rule for `make`: `LIBRARY: SOURCE SOURCE ...`.
fn rerun_if_sources_change(library: &Path) -> Result<()> {
    let rule = fs::read_to_string(library.with_extension("d"))?.replace("\\ ", "\0");
    for source in rule.split_whitespace().skip(1) {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    // The list leaves out the workspace's profiles and versions. A packaged crate has no workspace.
    for file in ["../Cargo.toml", "../Cargo.lock"].into_iter().filter(|it| Path::new(it).exists()) {
        println!("cargo::rerun-if-changed={file}");
    }
    Ok(())
}
