//! Both readers on good, untidy, wrong and hostile files.

use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const VERSION_1: &str = include_str!("../../tests/fixtures/version1.trace");
const RMM_LOG: &str = include_str!("../../tests/fixtures/rmm.csv");

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace> {
    Trace::read(Path::new("t"), bytes.as_ref())
}

fn refusal(input: impl Read) -> String {
    let error = Trace::read(Path::new("t"), input).unwrap_err();
    assert_eq!(error.exit_code(), 2);
    error.to_string()
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn alloc(slot: u32, bytes: u64, stream: u16) -> Op {
    Op::Alloc { slot, stream, bytes }
}

fn free(slot: u32) -> Op {
    Op::Free { slot }
}

#[test]
fn format_1_keeps_its_meaning() {
    let trace = read(VERSION_1).unwrap();
    let start = [alloc(0, 4096, 0), alloc(1, 32 << 20, 0), alloc(2, 1000, 1), free(1)];
    let end = [alloc(1, 48 << 20, 1), free(0), alloc(0, 0, 0), free(2)];
    assert_eq!(trace.ops, [start, end].concat());
    assert_eq!((trace.peak_live, trace.peak_op), ((48 << 20) + 5096, 4));
    assert_eq!((trace.slots, trace.streams, &trace.survivors[..]), (3, 2, &[1, 0][..]));
    assert_eq!(trace.locate(4), "t:6");
}

#[test]
fn an_rmm_log_leaves_out_failures_empty_blocks_and_older_blocks() {
    let (log, mut text) = (read(RMM_LOG).unwrap(), read(VERSION_1).unwrap());
    text.ops.retain(|&op| op != alloc(0, 0, 0));
    assert_eq!(log.ops, text.ops);
    assert_eq!(log.unmatched_frees, 1);
}

#[test]
fn how_a_file_was_saved_does_not_matter() {
    for file in [VERSION_1, RMM_LOG] {
        let (head, tail) = file.split_at(50);
        let forms: [Vec<u8>; 12] = [
            file.replace('\n', "\r\n").into(),
            file.replace('\n', "\r").into(),
            file.replace('\n', " # note, with a comma\n\n \t").into(),
            file.replace(',', ";").into(),
            file.replace(',', "\t").into(),
            file.replace(',', "\", \"").into(),
            file.replace("a ", "a\t \t").into(),
            file.trim_end().into(),
            format!("\u{feff}{file}").into(),
            [b"# caf\xe9\n", file.as_bytes()].concat(),
            gzip(format!("\u{feff}{file}")),
            [gzip(head), gzip(tail)].concat(),
        ];
        for (index, form) in forms.iter().enumerate() {
            assert_eq!(read(form).unwrap().ops, read(file).unwrap().ops, "form {index}");
        }
    }
}

#[test]
fn a_refusal_gives_file_line_and_cause() {
    let rmm = |rows: &str| format!("Action,Pointer,Size,Stream\n{rows}");
    let streams: String = (0..=65536).map(|i| format!("a {i} 1 {i}\n")).collect();
    let huge: String = (0..=4096).map(|i| format!("a {i} {} 0\n", 1u64 << 48)).collect();
    for (file, start) in [
        ("", "t: holds no allocations"),
        ("# vmpool trace 2\na 1 1 0", "t:1: trace format `2` is not one"),
        ("a 1 1 0\r\n\r\nf 1\r\nf 1", "t:4: this block is not live: a double free"),
        ("a 1 1 0\na 1 1 0", "t:2: this block is still live: line 1"),
        ("a 1 1", "t:1: expected `a ID BYTES STREAM` or `f ID`, found `a 1 1`"),
        ("a 1 1 0 0", "t:1: expected"),
        ("\x1b[2J", "t:1: expected `a ID BYTES STREAM` or `f ID`, found `\\u{1b}[2J`"),
        ("a 1 -5 0", "t:1: the size `-5` is not a whole number"),
        ("a 1 1,024 0", "t:1: the size `1,024` is not a whole number"),
        ("a 18446744073709551616 1 0", "t:1: the id `18446744073709551616`"),
        ("a 1 281474976710657 0", "t:1: 281474976710657 bytes is over the limit of 256.00 TiB"),
        (&huge, "t:4097: live blocks add up"),
        (&streams, "t:65537: over the limit of 65536 streams"),
        ("id,size\n", "t:1: no `Action` column"),
        (&rmm("allocate,0x10,1"), "t:2: 3 fields, but the header has 4"),
        (&rmm("grow,0x10,1,0"), "t:2: expected `allocate`, `free`"),
        (&rmm("allocate,0xZ,1,0"), "t:2: the pointer `0xZ`"),
        (&rmm("allocate,0x10,1,0\nfree,0x10,1,0\nfree,0x10,1,0"), "t:4: this block is not live"),
    ] {
        let message = refusal(file.as_bytes());
        assert!(message.starts_with(start), "{message}");
    }
    assert!(refusal(&b"\xff\xfea\0 \0"[..]).contains("UTF-16"));
}

#[test]
fn a_damaged_gzip_file_is_never_taken_for_a_shorter_trace() {
    let whole = gzip(VERSION_1);
    for length in 2..whole.len() {
        assert!(refusal(&whole[..length]).contains("gzip"), "{length}");
    }
}

#[test]
fn endless_input_is_refused() {
    assert!(refusal(io::repeat(b'a')).starts_with("t:1: the line is over the limit"));
    assert!(refusal(io::repeat(b'\n')).contains("too much text that is not operations"));
}

#[test]
fn gzip_bombs_are_refused_long_before_their_end() {
    for unit in ["\n", "# comment\n", "0", "a 1000000000000 100 0\nf 1000000000000\n"] {
        let bomb = gzip(unit.repeat((1 << 20) / unit.len())).repeat(1024);
        let mut unread = &bomb[..];
        assert!(refusal(&mut unread).contains("limit"), "{unit:?}");
        assert!(unread.len() > bomb.len() / 10 * 9, "{unit:?}");
    }
}

/// Checks what the replay loop relies on, by replaying against a table of sizes.
fn check(trace: &Trace) {
    let mut sizes = vec![None; trace.slots];
    let mut peak = 0;
    for op in &trace.ops {
        match *op {
            Op::Alloc { slot, stream, bytes } => {
                assert!(usize::from(stream) < trace.streams);
                assert_eq!(sizes[slot as usize].replace(bytes), None);
            }
            Op::Free { slot } => assert!(sizes[slot as usize].take().is_some()),
        }
        peak = peak.max(sizes.iter().flatten().sum());
    }
    assert_eq!(trace.peak_live, peak);
    assert!(trace.survivors.iter().all(|&slot| sizes[slot as usize].take().is_some()));
    assert!(sizes.iter().all(Option::is_none));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn both_formats_agree_on_any_valid_trace(
        steps in prop::collection::vec((1..12u64, 0..1u64 << 40, 0..4u64), 1..60),
    ) {
        let (mut text, mut log) = (String::new(), String::from("Action,Pointer,Size,Stream\n"));
        let mut live = [false; 12];
        for &(id, bytes, stream) in &steps {
            live[id as usize] ^= true;
            let (line, action) = match live[id as usize] {
                true => (format!("a {id} {bytes} {stream}\n"), "allocate"),
                false => (format!("f {id}\n"), "free"),
            };
            text += &line;
            log += &format!("{action},{id:#x},{bytes},{stream:#x}\n");
        }
        let trace = read(text).unwrap();
        check(&trace);
        prop_assert_eq!(trace.ops.len(), steps.len());
        prop_assert_eq!(trace.ops, read(log).unwrap().ops);
    }

    #[test]
    fn a_mangled_file_is_refused_or_safe_to_replay(
        mut file in prop::sample::select(vec![VERSION_1.into(), RMM_LOG.into(), gzip(VERSION_1)]),
        edits in prop::collection::vec(
            (any::<prop::sample::Index>(), 0..6usize, prop_oneof![any::<u8>(), b'0'..=b'9']),
            1..4,
        ),
    ) {
        for (at, removed, byte) in edits {
            let at = at.index(file.len());
            file.splice(at..file.len().min(at + removed), [byte]);
        }
        match read(file) {
            Ok(trace) => check(&trace),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}
