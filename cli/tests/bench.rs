//! `vmpool bench` on the host backend.

mod common;

use common::Desk;
use serde_json::Value;

fn workloads(report: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let workloads = report["workloads"].as_array().unwrap().iter();
    workloads.map(|workload| (workload["name"].as_str().unwrap(), &workload["allocators"][0]))
}

#[test]
fn every_checkerboard_completes_within_one_percent_of_live() {
    let report = Desk::new().json(&["bench", "--scenarios=checkerboard"]);
    assert_eq!(workloads(&report).count(), 6);
    for (name, figures) in workloads(&report) {
        let limit = figures["smallest_limit_over_live"].as_f64().unwrap();
        assert!(limit <= 1.01, "{name}: {limit}");
    }
}

#[test]
fn the_comb_completes_within_one_percent_of_live() {
    let report = Desk::new().json(&["bench", "--scenarios=comb", "--size=2G"]);
    let limit = workloads(&report).next().unwrap().1["smallest_limit_over_live"].as_f64();
    assert!(limit.is_some_and(|limit| limit <= 1.01), "{limit:?}");
}

#[test]
fn every_scenario_and_trace_gets_every_figure() {
    let desk = Desk::new().with("t", include_str!("fixtures/version1.trace"));
    let report = desk.json(&["bench", "t", "--size=256M", "--quick"]);
    assert_eq!(workloads(&report).count(), 13);
    for (name, figures) in workloads(&report) {
        let number = |key| figures.pointer(key).and_then(Value::as_f64).unwrap();
        assert!(number("/held_over_live") >= 1.0, "{name}");
        assert!(number("/first_pass/driver_calls") > 0.0, "{name}");
        assert!(number("/warm_pass/seconds") > 0.0, "{name}");
        assert!(number("/p50_seconds") <= number("/p99_seconds"), "{name}");
        assert!(figures["smallest_limit_over_live"].is_null(), "{name}");
    }
}

#[test]
fn a_trace_with_trims_takes_its_memory_again_in_a_warm_pass() {
    let desk = Desk::new().with("t", "t\na 0 8388608 0\nf 0\nt\n");
    let report = desk.json(&["bench", "t", "--no-scenarios", "--html=page"]);
    let (_, figures) = workloads(&report).next().unwrap();
    assert_eq!(figures["peak_held_bytes"], 8 << 20);
    assert!(figures["warm_pass"]["driver_calls"].as_u64() > Some(0), "{figures}");
}

#[test]
fn without_a_gpu_it_says_that_vmpool_runs_alone() {
    let desk = Desk::new();
    let text = desk.text(&["bench", "--scenarios=streams", "--size=256M"]);
    assert!(text.contains("vmpool runs alone") && text.contains("streams take turns"), "{text}");
    desk.fails(&["bench", "--allocators=cuMemAlloc"], 2, "cuMemAlloc needs a GPU");
    desk.fails(&["bench", "--size=1M"], 2, "from 256MiB");
}

#[test]
fn a_scenario_takes_half_of_a_small_card() {
    let report = Desk::new().json(&["bench", "--scenarios=streams", "--card=1G", "--quick"]);
    assert_eq!(report["workloads"][0]["peak_live_bytes"], 512 << 20);
}

#[test]
fn a_trace_too_large_for_the_card_is_a_row_and_not_a_failure() {
    let desk = Desk::new().with("<b>", "a 0 100000000000 0");
    let report = desk.json(&["bench", "<b>", "--no-scenarios", "--html=page"]);
    assert_eq!(report["workloads"][0]["allocators"][0]["completed"], false);
    assert!(desk.read("page").contains("<h2>&#60;b&#62;</h2>"));
    assert!(desk.read("page").contains("out of memory"));
}
