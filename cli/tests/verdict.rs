//! What `vmpool replay` concludes from a file of PyTorch's. `make.py` writes the fixtures.

mod common;

use common::Desk;
use serde_json::{Value, json};

const MIB: i64 = 1 << 20;

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/torch/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The JSON report, after a check that the text starts with its sentences and the page has them.
fn replay(file: &[u8], flags: &[&str]) -> Value {
    let (desk, args) =
        (Desk::new().with("t", file), [&["replay", "t", "--html=page"], flags].concat());
    let (report, text) = (desk.json(&args), desk.text(&args));
    let page = desk.read("page").replace("&#39;", "'");
    let summary: Vec<String> =
        serde_json::from_value(report["verdict"]["summary"].clone()).unwrap();
    assert!(text.starts_with(&(summary.join("\n") + "\n\ntrace ")), "{text}");
    assert!(summary.iter().all(|line| page.contains(&format!(">{line}</p>"))), "{page}");
    report
}

fn snapshot(name: &str) -> Value {
    replay(&fixture(&format!("{name}.pickle")), &[])
}

fn line(report: &Value, index: usize) -> &str {
    report["verdict"]["summary"][index].as_str().unwrap()
}

/// A key of vmpool's outcome, and the same of the estimate for expandable segments.
fn both(report: &Value, key: &str) -> Value {
    json!(["vmpool", "expandable_estimate"].map(|who| &report["verdict"][who][key]))
}

#[test]
fn a_request_that_fragments_refused_would_have_fitted() {
    let report = snapshot("refused");
    assert_eq!(
        line(&report, 0),
        "With vmpool, the request that ran out of memory would have fitted, with 1.10 GiB to spare."
    );
    assert!(line(&report, 1).contains("were off. With them, by estimate, it would have fitted"));
    // The card has 8,292 MiB and 7,168 are needed, which is 7,180 in pages of 20.
    assert_eq!(both(&report, "spare_bytes"), json!([1124 * MIB, 1112 * MIB]));
    assert_eq!(both(&report, "saving_bytes"), json!([null, null]));
    assert_eq!(report["torch_gaps"], json!(["stopped"]));
}

#[test]
fn a_request_that_is_too_large_for_the_card_would_not() {
    let report = snapshot("refused_too_large");
    assert!(line(&report, 0).ends_with("would not have fitted, by 924.00 MiB."));
    assert_eq!(both(&report, "fits"), json!([false, false]));
}

#[test]
fn free_memory_that_a_limit_kept_from_pytorch_is_not_counted() {
    let report = snapshot("refused_by_a_limit");
    assert_eq!(both(&report, "fits"), json!([null, null]));
    assert!(line(&report, 2).contains("a limit such as a memory fraction"));
}

#[test]
fn expandable_segments_give_back_their_holes_before_they_fail() {
    let report = snapshot("refused_in_holes");
    assert_eq!(both(&report, "spare_bytes"), json!([20 * MIB, 20 * MIB]));
}

#[test]
fn the_answer_is_for_the_recorded_card_whatever_the_flags() {
    let flags = ["--card=2G", "--overflow=8G", "--passes=2"];
    let report = replay(&fixture("refused.pickle"), &flags);
    assert_eq!(both(&report, "spare_bytes"), both(&snapshot("refused"), "spare_bytes"));
}

#[test]
fn a_snapshot_of_expandable_segments_says_so_and_has_no_estimate() {
    let report = snapshot("refused_expandable");
    assert_eq!(line(&report, 1), "Expandable segments were already on.");
    assert_eq!(report["torch_allocator"], "expandable_segments");
    assert_eq!(both(&report, "fits"), json!([true, null]));
}

#[test]
fn a_whole_recording_gives_the_saving_and_the_share_of_expandable_segments() {
    let report = snapshot("whole");
    assert!(line(&report, 0).ends_with("PyTorch reserved, with 4.00 GiB (50.0%) to spare."));
    assert_eq!(both(&report, "saving_bytes"), json!([4096 * MIB, 4092 * MIB]));
    assert_eq!(report["torch_gaps"], json!([]));

    let report = snapshot("holes");
    assert_eq!(both(&report, "saving_bytes"), json!([100 * MIB, 20 * MIB]));
    assert!(line(&report, 1).contains("by estimate, PyTorch would get 20.00 MiB of that saving"));
}

#[test]
fn a_late_recording_saves_only_what_pytorch_added_since() {
    let report = snapshot("late");
    assert_eq!(both(&report, "saving_bytes"), json!([2048 * MIB, 2048 * MIB]));
    assert!(line(&report, 2).starts_with("The recording began with 6.00 GiB reserved."));
}

#[test]
fn a_graph_pool_saves_nothing_though_its_blocks_are_free() {
    let report = snapshot("graph");
    assert_eq!(report["verdict"]["vmpool"]["saving_bytes"], 10 * MIB);
    assert_eq!(report["torch_gaps"], json!(["private_pools"]));
}

#[test]
fn no_saving_is_claimed_where_the_file_supports_none() {
    let profile = String::from_utf8(fixture("profile.json")).unwrap();
    let profile = profile.replace("[OutOfMemory]", "cudaGraphLaunch");
    for (file, gap) in [
        (fixture("no_history.pickle"), "no_history"),
        (fixture("segments.pickle"), "no_history"),
        (fixture("too_late.pickle"), "late_start"),
        (fixture("on_vmpool.pickle"), "no_reserve"),
        (profile.into_bytes(), "hidden_graphs"),
    ] {
        let report = replay(&file, &[]);
        assert_eq!(line(&report, 0), "This file cannot show whether vmpool would save memory.");
        assert_eq!(both(&report, "saving_bytes"), json!([null, null]), "{gap}");
        assert!(report["torch_gaps"].as_array().unwrap().contains(&json!(gap)), "{report}");
        let text = Desk::new().with("t", file).text(&["replay", "t"]);
        assert!(text.contains(" reserved\n") && !text.contains('%'), "{text}");
    }
}

#[test]
fn memory_that_overflows_to_the_host_is_no_saving() {
    let report = replay(&fixture("whole.pickle"), &["--limit=1G", "--overflow=8G"]);
    assert_eq!(both(&report, "saving_bytes"), json!([4096 * MIB, null]));
}

#[test]
fn a_snapshot_of_a_larger_card_needs_no_flag() {
    assert_eq!(snapshot("large_card")["peak_held_bytes"], 96 * 1024 * MIB);
}

#[test]
fn other_formats_have_no_verdict() {
    let desk = Desk::new().with("t", include_bytes!("fixtures/version1.trace"));
    assert_eq!(desk.json(&["replay", "t"])["verdict"], Value::Null);
    assert!(desk.text(&["replay", "t"]).starts_with("trace "));
}
