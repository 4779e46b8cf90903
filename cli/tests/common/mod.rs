//! Runs the built command as a user does.

use std::path::PathBuf;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A scratch folder that the command runs in.
pub struct Desk(TempDir);

impl Desk {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.path(name), contents).unwrap();
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vmpool"));
        command.args(args).current_dir(&self.0).env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    /// Standard output of a run that must succeed.
    #[track_caller]
    pub fn text(&self, args: &[&str]) -> String {
        let Output { status, stdout, stderr } = self.command(args).output().unwrap();
        assert!(status.success(), "{args:?}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.text(&[args, &["--json"]].concat())).unwrap()
    }

    /// Checks that a run exits with `code`, prints no result and says `cause`.
    #[track_caller]
    pub fn fails(&self, args: &[&str], code: i32, cause: &str) {
        let Output { status, stdout, stderr } = self.command(args).output().unwrap();
        let message = String::from_utf8_lossy(&stderr);
        assert_eq!((status.code(), stdout.len()), (Some(code), 0), "{args:?}: {message}");
        assert!(message.contains(cause), "{args:?}: {message}");
    }
}
