//! `vmpool info`, run as a user runs it.

mod common;

use std::process::Command;

use common::{Desk, output};
use serde_json::Value;

#[test]
fn with_no_card_it_says_why() {
    let json = Desk::new().json(&["info"]);
    assert_eq!(json["usable"], false);
    let reason = json["reason"].as_str().unwrap();
    assert!(reason.contains("libcuda") || reason.contains("cuInit"), "{reason}");
    assert_eq!(Desk::new().text(&["info"]), format!("No usable driver: {reason}\n"));
}

#[test]
fn a_bad_ordinal_is_bad_input() {
    Desk::new().fails(&["info", "--device", "first"], 2, "--device");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_card_is_described_and_its_memory_adds_up() {
    // A bundle runs on another machine, and says where the command is there.
    let path = std::env::var_os("VMPOOL_COMMAND").unwrap_or(env!("CARGO_BIN_EXE_vmpool").into());
    let info = |args: &[&str]| output(Command::new(&path).arg("info").args(args));
    let (code, text, notes) = info(&["--json"]);
    assert_eq!(code, Some(0), "{notes}");
    let json: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(json["pools"][0]["supported"], true);
    let [in_use, stacks, other] = ["in_use", "estimated_stacks", "estimated_other"]
        .map(|part| json["memory"][format!("{part}_bytes")].as_u64().unwrap());
    assert!(stacks > 0 && stacks + other == in_use);
    assert!(info(&[]).1.contains(json["name"].as_str().unwrap()));
    assert_eq!(info(&["--device", "4096"]).0, Some(2));
}
