//! `vmpool replay` and `vmpool bench` on PyTorch's snapshots and profiler traces.

mod common;

use std::fs::File;

use common::Desk;
use serde_json::{Value, json};

fn desk() -> Desk {
    Desk::new()
        .with("snapshot", include_bytes!("fixtures/torch/history.pickle"))
        .with("profile", include_bytes!("fixtures/torch/profile.json"))
        .with("text", include_bytes!("fixtures/version1.trace"))
}

fn baseline(report: &Value) -> Value {
    json!([report["trace_device"], report["peak_live_bytes"], report["torch_peak_reserved_bytes"]])
}

#[test]
fn both_commands_give_what_pytorch_reserved() {
    let desk = desk();
    for (file, expected) in [
        ("snapshot", json!([1, (84 << 20) - 3, 124 << 20])),
        ("profile", json!([0, 70 << 20, 100 << 20])),
        ("text", json!([null, (48 << 20) + 5096, null])),
    ] {
        assert_eq!(baseline(&desk.json(&["replay", file, "--verify"])), expected);
        let report = desk.json(&["bench", file, "--no-scenarios", "--quick"]);
        assert_eq!(baseline(&report["workloads"][0]), expected);
    }
}

#[test]
fn a_benchmark_has_a_row_for_pytorch_only_where_the_file_explains_its_reserve() {
    let desk = desk();
    let files = ["snapshot", "profile", "text"];
    let flags = ["bench", "--no-scenarios", "--quick", "--html=page"];
    let text = desk.text(&[&flags[..], &files].concat());
    let lines = text.lines().skip_while(|line| !line.starts_with("snapshot ("));
    let lines: Vec<Vec<_>> = lines.map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(lines[2][..4], ["PyTorch,", "as", "recorded", "1.476"]);
    let others = [1, 3, 4, 5, 6].map(|line| lines[line][0]);
    assert_eq!(others, ["vmpool", "profile", "vmpool", "text", "vmpool"]);
    assert!(desk.read("page").contains("<b>1.476</b> PyTorch, as recorded"));
}

#[test]
fn a_flag_picks_the_device() {
    let desk = desk();
    let report = desk.json(&["replay", "snapshot", "--trace-device=0"]);
    assert_eq!(baseline(&report), json!([0, 1000, 2 << 20]));
    desk.fails(&["bench", "snapshot", "--trace-device=2"], 2, "on device 2, only on 0, 1");
    assert!(
        desk.notes(&["replay", "text", "--trace-device=0"]).contains("this format has no devices")
    );
}

#[test]
fn out_of_memory_names_the_event() {
    desk().fails(&["replay", "snapshot", "--card=64M"], 1, "snapshot: event 2: out of memory");
}

#[test]
fn a_pickle_that_names_code_exits_with_2() {
    let desk = Desk::new().with("t", include_bytes!("fixtures/torch/code.pickle"));
    for command in ["replay", "bench"] {
        desk.fails(&[command, "t"], 2, "t: this pickle names code (STACK_GLOBAL)");
    }
}

#[test]
fn too_large_a_file_is_refused_unread() {
    let desk = desk();
    for name in ["snapshot", "profile"] {
        File::options().write(true).open(desk.path(name)).unwrap().set_len((4 << 30) + 1).unwrap();
        desk.fails(&["replay", name], 2, "over the limit of 4 GiB");
    }
}

#[test]
fn neither_is_taken_for_a_plan() {
    desk().fails(&["plan", "snapshot"], 2, "this is a Python pickle, not CSV");
    desk().fails(&["plan", "profile"], 2, "this is JSON, not CSV");
}
