//! `vmpool replay` on the host backend.

mod common;

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use common::{Desk, succeed};
use flate2::read::GzDecoder;
use serde_json::{Value, json};

/// Each recorded trace, with its operations and its peak live bytes.
const RECORDED: [(&str, u64, u64); 5] = [
    ("gnn_sampled", 37_034, 13_995_810_344),
    ("gpt2_train", 136_418, 28_167_387_532),
    ("llama_generate", 297_810, 12_197_171_868),
    ("llama_lora", 148_578, 15_771_816_200),
    ("resnet_multiscale", 46_143, 10_949_044_639),
];
const SMALL: &str = include_str!("fixtures/version1.trace");

fn recorded(name: &str) -> String {
    format!("{}/../benches/traces/{name}.trace.gz", env!("CARGO_MANIFEST_DIR"))
}

fn peak_held(report: &Value) -> u64 {
    report["peak_held_bytes"].as_u64().unwrap()
}

#[test]
fn every_recorded_trace_holds_within_two_percent_of_live() {
    for (name, ops, live) in RECORDED {
        let report = Desk::new().json(&["replay", &recorded(name), "--passes=2"]);
        assert_eq!((&report["ops"], &report["peak_live_bytes"]), (&json!(ops), &json!(live)));
        let ratio = peak_held(&report) as f64 / live as f64;
        assert!((1.0..=1.02).contains(&ratio), "{name}: {ratio}");
    }
}

#[test]
fn traces_with_side_streams_stop_growing_after_their_second_pass() {
    for (name, most) in [("fsdp2", 1.10), ("offload", 1.15)] {
        let [second, last] = ["--passes=2", "--passes=20"]
            .map(|passes| Desk::new().json(&["replay", &recorded(name), passes]));
        let ratio = peak_held(&last) as f64 / last["peak_live_bytes"].as_f64().unwrap();
        assert!(ratio <= most, "{name}: {ratio}");
        assert_eq!(peak_held(&second), peak_held(&last), "{name}");
        assert_eq!(last["passes"][19]["driver_calls"], 0, "{name}");
    }
}

#[test]
fn every_recorded_trace_completes_within_one_percent_of_live() {
    for (name, _, live) in RECORDED {
        let limit = live + live / 100;
        let report = Desk::new().json(&["replay", &recorded(name), &format!("--limit={limit}")]);
        assert!(peak_held(&report) <= limit, "{name}");
    }
}

#[test]
fn every_recorded_trace_fits_in_a_tenth_more_when_spread_over_32_streams() {
    for (name, _, live) in RECORDED {
        let lines = BufReader::new(GzDecoder::new(File::open(recorded(name)).unwrap())).lines();
        let spread = |line: io::Result<String>| match line.unwrap().split(' ').collect::<Vec<_>>()[..]
        {
            ["a", id, bytes, _] => format!("a {id} {bytes} {}\n", id.parse::<u64>().unwrap() % 32),
            ref free => free.join(" ") + "\n",
        };
        let desk = Desk::new().with("t", lines.map(spread).collect::<String>());
        let report = desk.json(&["replay", "t", &format!("--limit={}", live + live / 10)]);
        assert_eq!(report["streams"], 32, "{name}");
    }
}

#[test]
fn contents_survive_a_tight_limit() {
    let args = ["replay", &recorded("resnet_multiscale"), "--verify", "--limit=10.3G"];
    assert_eq!(Desk::new().json(&args)["verified"], true);
}

#[test]
fn a_card_that_is_too_small_overflows_and_says_so_once() {
    let blocks = (0..40).map(|id| format!("a {id} {} {}\n", [5 << 20, 1000][id % 2], id % 3));
    let desk = Desk::new().with("t", blocks.collect::<String>());
    let replay = ["replay", "t", "--card=64M", "--verify", "--passes=2"];
    let with = |flags: &[&'static str]| [&replay[..], flags].concat();
    desk.fails(&replay, 1, "out of memory");
    desk.fails(&with(&["--overflow=8M"]), 1, "left of 8.00 MiB");
    desk.fails(&with(&["--overflow=1K"]), 2, "less than a granule");

    let (text, notes) = succeed(&mut desk.command(&with(&["--overflow=1G", "--html=page"])));
    assert!(text.contains("at its peak, of 1.00 GiB allowed"), "{text}{notes}");
    assert_eq!(notes.matches("overflows to host memory (up to 1.00 GiB)").count(), 1, "{notes}");
    let report = desk.json(&with(&["--overflow=1G"]));
    // An eighth of so small a card is left to other libraries.
    assert_eq!((peak_held(&report), &report["overflow_limit_bytes"]), (56 << 20, &json!(1 << 30)));
    // At most, each large block and each stream's small ones have whole granules to themselves.
    let in_all = 56 + (report["peak_overflow_bytes"].as_u64().unwrap() >> 20);
    assert!((20 * 5..=20 * 6 + 3 * 2).contains(&in_all), "{in_all} MiB");
}

#[test]
fn live_neighbours_pin_nothing_with_or_without_compaction() {
    // Blocks take the place of a large one. Every other one then goes.
    let mut text = format!("a 0 {} 0\nf 0\n", 256 << 20);
    text.extend((0..64).map(|id| format!("a {id} {} 0\n", 4 << 20)));
    text.extend((0..64).step_by(2).map(|id| format!("f {id}\n")));
    let desk = Desk::new().with("t", format!("{text}a 0 {} 0\n", 860 << 20));
    let replay = ["replay", "t", "--limit=1G", "--verify"];
    assert!(peak_held(&desk.json(&[&replay[..], &["--compact"]].concat())) <= 1 << 30);
    assert!(peak_held(&desk.json(&replay)) <= 1 << 30);
}

#[test]
fn with_compaction_nothing_is_paid_ahead() {
    let mut text = format!("a 0 {} 0\nf 0\n", 256 << 20);
    let desk = Desk::new().with("large", &text);
    text.extend((0..50).map(|id| format!("a {id} {} 0\n", 5 << 20)));
    let desk = desk.with("then small", text);
    let [before, after] = ["large", "then small"].map(|trace| {
        desk.json(&["replay", trace, "--compact"])["passes"][0]["driver_calls"].as_u64().unwrap()
    });
    assert!(after < before + 10, "{before} driver calls became {after}");
}

#[test]
fn without_a_gpu_it_says_that_it_uses_the_host() {
    let desk = Desk::new().with("t", SMALL);
    let text = desk.text(&["replay", "t"]);
    assert!(
        text.contains("host: no usable GPU") && text.contains("peak live  48.00 MiB"),
        "{text}"
    );
    desk.fails(&["replay", "t", "--backend=cuda"], 2, "--backend host");
}

#[test]
fn each_pass_has_its_own_time_and_driver_calls() {
    let desk = Desk::new().with("t", SMALL);
    let report = desk.json(&["replay", "t", "--backend=host", "--passes=4", "--verify"]);
    let [first, _, _, last] = &report["passes"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!(report["backend"], "host");
    assert!(first["seconds"].as_f64() > Some(0.0) && first["driver_calls"].as_u64() > Some(0));
    assert!(last["driver_calls"].as_u64().unwrap() < first["driver_calls"].as_u64().unwrap());
}

#[test]
fn smaller_chunks_take_more_driver_calls() {
    let desk = Desk::new().with("t", "a 0 1073741824 0");
    let calls = |flag| desk.json(&["replay", "t", flag])["passes"][0]["driver_calls"].as_u64();
    assert!(calls("--max-chunk=2MiB") > Some(512) && calls("--max-chunk=64M") < Some(128));
}

#[test]
fn a_free_is_fenced_on_each_stream_that_used_the_block() {
    let shared = include_str!("fixtures/version2.trace");
    let desk = Desk::new().with("shared", shared).with("private", shared.replace("u ", "# "));
    let [shared, private] = ["shared", "private"].map(|trace| {
        let report = desk.json(&["replay", trace, "--passes=3"]);
        report["passes"][2]["driver_calls"].as_u64().unwrap()
    });
    assert!(private == 0 && shared >= 3, "{private} and {shared} driver calls");
    assert_eq!(desk.json(&["replay", "shared", "--verify"])["streams"], 3);
}

#[test]
fn a_trim_gives_the_memory_back_in_every_pass() {
    let trims = include_str!("fixtures/version3.trace");
    let desk = Desk::new().with("trims", trims).with("none", trims.replace("\nt", "\n"));
    let [trims, none] = ["trims", "none"]
        .map(|trace| desk.json(&["replay", trace, "--passes=3", "--verify", "--html=page"]));
    assert_eq!((&trims["ops"], &trims["held_bytes"]), (&json!(10), &json!(0)));
    assert_eq!((&none["ops"], none["held_bytes"].as_u64()), (&json!(7), Some(peak_held(&none))));
    let last_calls = |report: &Value| report["passes"][2]["driver_calls"].as_u64();
    assert!(last_calls(&trims) > last_calls(&none), "{trims} {none}");
}

#[test]
fn a_card_of_any_size_holds_that_much_and_no_more() {
    for size in [2u64 << 20, 24 << 30, 288 << 30, 4 << 40] {
        let desk = Desk::new().with("full", format!("a 0 {size} 0"));
        let desk = desk.with("over", format!("a 0 {size} 0\na 1 1 0"));
        let card = format!("--card={size}");
        assert_eq!(peak_held(&desk.json(&["replay", "full", &card, "--verify"])), size);
        desk.fails(&["replay", "over", &card], 1, "over:2: out of memory");
    }
    let desk = Desk::new().with("t", SMALL);
    assert!(desk.text(&["replay", "t", "--card=141G"]).contains("host: an imitation 141 GiB card"));
    assert_eq!(desk.json(&["replay", "t", "--card=18446744073709551615"])["ops"], 8);
    desk.fails(&["replay", "t", "--card=1M"], 2, "at least a granule");
    desk.fails(&["replay", "t", "--card=1G", "--backend=cuda"], 2, "on a GPU, use `--limit`");
}

#[test]
fn a_high_limit_enlarges_the_card_unless_its_size_is_given() {
    let desk = Desk::new().with("t", format!("a 0 {} 0", 100u64 << 30));
    assert_eq!(peak_held(&desk.json(&["replay", "t", "--limit=100G"])), 100 << 30);
    desk.fails(&["replay", "t", "--limit=100G", "--card=96G"], 1, "the card has 96.00 GiB");
}

#[test]
fn an_rmm_log_replays_and_owns_up_to_what_it_left_out() {
    let desk = Desk::new().with("log", include_str!("fixtures/rmm.csv"));
    assert_eq!(desk.json(&["replay", "log"])["peak_live_bytes"], (48 << 20) + 5096);
    assert!(desk.notes(&["replay", "log"]).contains("older than the log"));
}

#[test]
fn a_cut_last_line_is_left_out_with_a_note() {
    let desk = Desk::new().with("t", format!("{SMALL}a 4 10"));
    assert_eq!(desk.json(&["replay", "t"])["ops"], 8);
    assert!(desk.notes(&["replay", "t"]).starts_with("note: t: left out line 10"));
}

#[test]
fn out_of_memory_exits_with_1_and_names_the_line() {
    let desk = Desk::new().with("t", SMALL).with("huge", "\na 0 100000000000 0");
    desk.fails(&["replay", "t", "--limit=44M", "--json"], 1, "t:6: out of memory");
    desk.fails(&["replay", "huge"], 1, "huge:2: out of memory");
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    let desk = Desk::new().with("t", SMALL).with("twice", "a 1 1 0\nf 1\nf 1\n");
    desk.fails(&["replay", "twice"], 2, "twice:3: this block is not live");
    desk.fails(&["replay", "missing"], 2, "missing: No such file");
    desk.fails(&["replay", "."], 2, ".: Is a directory");
    desk.fails(&["replay", "t", "--limit=lots"], 2, "8GiB");
    desk.fails(&["replay", "t", "--passes=0"], 2, "--passes");
    desk.fails(&["replay", "t", "--max-chunk=0"], 2, "chunk");
    desk.fails(&["replay", "t", "--html=no/such/folder"], 2, "no/such/folder: No such file");
    desk.fails(&["replay", "t", "--html=./t"], 2, "would overwrite");
    assert_eq!(desk.read("t"), SMALL);
}

#[test]
fn a_closed_pipe_is_no_failure() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let desk = Desk::new().with("t", SMALL);
    for flag in ["--passes=1", "--json"] {
        let writer = writer.try_clone().unwrap();
        assert_eq!(succeed(desk.command(&["replay", "t", flag]).stdout(writer)).1, "");
    }
}

#[test]
fn the_page_stands_alone_and_keeps_a_file_name_as_text() {
    let name = "<img src=x>&\"'.trace";
    let desk = Desk::new().with(name, SMALL);
    desk.text(&["replay", name, "--html=page"]);
    let page = desk.read("page");
    assert!(page.contains("<h1>&#60;img src=x&#62;&#38;&#34;&#39;.trace</h1>"));
    assert!(page.contains("Memory over time") && page.contains("large blocks: 48.00 MiB"));
    assert!(["<img", "<script", "http", "url("].iter().all(|outside| !page.contains(outside)));
}

#[test]
fn a_run_that_is_out_of_memory_still_gets_its_page() {
    let desk = Desk::new().with("t", SMALL);
    desk.fails(&["replay", "t", "--limit=44M", "--html=page"], 1, "t:6: out of memory");
    assert!(desk.read("page").contains("addresses when memory ran out"));
}
