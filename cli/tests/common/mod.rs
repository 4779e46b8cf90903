//! Runs the built command as a user does.

#![allow(dead_code, reason = "each test program uses its own part")]

use std::path::PathBuf;
use std::process::Command;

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
        succeed(&mut self.command(args)).0
    }

    /// Standard error of a run that must succeed.
    #[track_caller]
    pub fn notes(&self, args: &[&str]) -> String {
        succeed(&mut self.command(args)).1
    }

    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        serde_json::from_str(&self.text(&[args, &["--json"]].concat())).unwrap()
    }

    /// Checks that a run exits with `code`, prints no result and says `cause`.
    #[track_caller]
    pub fn fails(&self, args: &[&str], code: i32, cause: &str) {
        let (actual, printed, message) = output(&mut self.command(args));
        assert_eq!((actual, &*printed), (Some(code), ""), "{args:?}: {message}");
        assert!(message.contains(cause), "{args:?}: {message}");
    }
}

/// The exit code, standard output and standard error.
pub fn output(command: &mut Command) -> (Option<i32>, String, String) {
    let output = command.output().unwrap();
    let [printed, notes] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    (output.status.code(), printed, notes)
}

/// Standard output and standard error of a command that must succeed.
#[track_caller]
pub fn succeed(command: &mut Command) -> (String, String) {
    let (code, printed, notes) = output(command);
    assert_eq!(code, Some(0), "{command:?}: {notes}");
    (printed, notes)
}
