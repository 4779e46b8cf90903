//! The readers of text traces and RMM logs, on good, untidy, wrong and hostile files.

use std::io::{self, Write};

use flate2::{Compression, write::GzEncoder};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const VERSION_1: &str = include_str!("../../tests/fixtures/version1.trace");
const VERSION_2: &str = include_str!("../../tests/fixtures/version2.trace");
const VERSION_3: &str = include_str!("../../tests/fixtures/version3.trace");
const RMM_LOG: &str = include_str!("../../tests/fixtures/rmm.csv");

pub fn read(bytes: impl AsRef<[u8]>) -> Result<Trace> {
    Trace::read(Path::new("t"), bytes.as_ref())
}

pub fn refusal(input: impl Read) -> String {
    let error = Trace::read(Path::new("t"), input).unwrap_err();
    assert_eq!(error.exit_code(), 2);
    error.to_string()
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn alloc(slot: u32, bytes: u64, stream: u16) -> Op {
    Op::Alloc { slot, stream, bytes }
}

pub fn free(slot: u32) -> Op {
    Op::Free { slot }
}

fn rmm(rows: &str) -> String {
    format!("Action,Pointer,Size,Stream\n{rows}")
}

#[test]
fn format_1_keeps_its_meaning() {
    let trace = read(VERSION_1).unwrap();
    let start = [alloc(0, 4096, 0), alloc(1, 32 << 20, 0), alloc(2, 1000, 1), free(1)];
    let end = [alloc(1, 48 << 20, 1), free(0), alloc(0, 0, 0), free(2)];
    assert_eq!(trace.ops, [start, end].concat());
    assert_eq!(trace.peak_live, (48 << 20) + 5096);
    assert_eq!((trace.slots, trace.streams, &trace.survivors[..]), (3, 2, &[1, 0][..]));
    assert_eq!(trace.locate(4), "t:6");
}

#[test]
fn format_2_has_uses_on_other_streams() {
    let trace = read(VERSION_2).unwrap();
    let used = |slot, stream| Op::Use { slot, stream };
    let start = [alloc(0, 32 << 20, 0), alloc(1, 4096, 1), used(0, 1), used(0, 2)];
    let end = [used(1, 0), free(0), alloc(0, 32 << 20, 0), free(1)];
    assert_eq!(trace.ops, [start, end].concat());
    assert_eq!((trace.peak_live, trace.streams), ((32 << 20) + 4096, 3));
}

#[test]
fn format_3_has_trims_in_either_case() {
    let start = [Op::Trim, alloc(0, 32 << 20, 0), alloc(1, 4 << 20, 1)];
    let middle = [Op::Use { slot: 0, stream: 1 }, free(0), Op::Trim, alloc(0, 8 << 20, 0)];
    let ops = [&start[..], &middle, &[free(0), free(1), Op::Trim]].concat();
    for file in [VERSION_3, &VERSION_3.to_uppercase()] {
        let trace = read(file).unwrap();
        assert_eq!((&trace.ops, trace.peak_live), (&ops, 36 << 20));
    }
}

#[test]
fn an_rmm_log_starts_with_its_older_blocks_and_leaves_out_failures_and_empty_blocks() {
    let (log, mut text) = (read(RMM_LOG).unwrap(), read(VERSION_1).unwrap());
    text.ops.retain(|&op| op != alloc(0, 0, 0));
    assert_eq!(log.ops, [&[alloc(0, 512, 0), free(0)], &text.ops[..]].concat());
    assert!(log.notes[0].ends_with("count as live from its start: 1"));
    assert_eq!(log.notes[1], "left out requests that RMM had no memory for: 1");

    let late = read(rmm("allocate,0x10,100,0\nfree,0x10,100,0\nfree,0x20,7,0\n")).unwrap();
    assert_eq!(late.ops, [alloc(1, 7, 0), alloc(0, 100, 0), free(0), free(1)]);
    assert_eq!((late.peak_live, late.slots, late.lines), (107, 2, vec![4, 2, 3, 4]));
}

#[test]
fn deallocate_is_a_free() {
    let guide = read(RMM_LOG.replace(",free,", ",deallocate,")).unwrap();
    assert_eq!(guide.ops, read(RMM_LOG).unwrap().ops);
}

#[test]
fn a_free_on_another_stream_waits_for_that_stream() {
    let trace = read(rmm("allocate,0x10,8,0x0\nfree,0x10,8,0x70\n")).unwrap();
    assert_eq!(trace.ops, [alloc(0, 8, 0), Op::Use { slot: 0, stream: 1 }, free(0)]);
}

#[test]
fn a_spreadsheets_error_in_any_cell_never_drops_its_row() {
    let (clean, row) = (read(RMM_LOG).unwrap(), RMM_LOG.lines().nth(7).unwrap());
    for (delimiter, indent) in [(",", ""), ("\t", ""), (",", ",")] {
        for (error, column) in ["#N/A", "####", "#REF!"].iter().flat_map(|it| [it; 6]).zip(0..) {
            let mut cells: Vec<_> = row.split(',').collect();
            cells[column % 6] = error;
            let file = RMM_LOG.replace(row, &cells.join(",")).replace(',', delimiter);
            match read(file.lines().map(|line| format!("{indent}{line}\n")).collect::<String>()) {
                Ok(trace) => assert!(trace.ops == clean.ops && column % 6 < 2, "{file}"),
                Err(why) => assert!(why.to_string().starts_with("t:8: "), "{why}"),
            }
        }
    }
}

#[test]
fn a_log_that_stops_inside_a_known_stream_leaves_that_row_out() {
    let log = |last| read(rmm(&format!("allocate,0x10,8,0x5a70\nallocate,0x20,8,{last}"))).unwrap();
    assert_eq!(log("0x5a").notes, ["left out line 3, which is cut short"]);
    assert_eq!(["0x5a", "0x5a70", "0x6", "0x5a\n"].map(|last| log(last).ops.len()), [1, 2, 2, 2]);
}

#[test]
fn how_a_file_was_saved_does_not_matter() {
    for file in [VERSION_1, VERSION_2, VERSION_3, RMM_LOG] {
        let (head, tail) = file.split_at(50);
        let forms: [Vec<u8>; 15] = [
            file.replace('\n', "\r\n").into(),
            file.replace('\n', "\r").into(),
            file.replace('\n', " # note, with a comma\n\n \t").into(),
            file.replace(',', ";").into(),
            file.replace(',', "\t").into(),
            file.replace(',', "\", \"").into(),
            file.replace("a ", "a\t \t").into(),
            file.trim_end().into(),
            format!("{file}\x1a").into(),
            format!("\u{feff}{file}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
            gzip(file.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>()),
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
    let streams: String = (0..=65536).map(|i| format!("a {i} 1 {i}\n")).collect();
    let huge: String = (0..=4096).map(|i| format!("a {i} {} 0\n", 1u64 << 48)).collect();
    for (file, start) in [
        ("", "t: holds no allocations"),
        ("t\nt\n", "t: holds no allocations"),
        ("# vmpool trace 4\na 1 1 0", "t:1: trace format `4` is not one"),
        ("# VMPOOL TRACE 4\nA 1 1 0", "t:1: trace format `4` is not one"),
        ("a 1 1 0\nt 0", "t:2: expected"),
        ("a 1 1 0\nf 1\nu 1 2", "t:3: this block is not live, so no stream can use it"),
        ("a 1 1 0\nu 1\n", "t:2: expected"),
        ("a 1 1 0\nu 1 side", "t:2: the stream `side` is not a whole number"),
        ("a 1 1 0\r\n\r\nf 1\r\nf 1", "t:4: this block is not live: a double free"),
        ("a 1 1 0\na 1 1 0", "t:2: this block is still live: line 1"),
        ("a 1 1", "t:1: expected `a ID BYTES STREAM`, `u ID STREAM`, `f ID` or `t`, found `a 1 1`"),
        ("a 1 1 0 0", "t:1: expected"),
        (
            "\x1b[2J",
            "t:1: expected `a ID BYTES STREAM`, `u ID STREAM`, `f ID` or `t`, found `\\u{1b}[2J`",
        ),
        ("a 1 -5 0", "t:1: the size `-5` is not a whole number"),
        ("a 1 1,024 0", "t:1: the size `1,024` is not a whole number"),
        ("a 18446744073709551616 1 0", "t:1: the id `18446744073709551616`"),
        ("a 1 281474976710657 0", "t:1: 281474976710657 bytes is over the limit of 256.00 TiB"),
        (&huge, "t:4097: live blocks add up"),
        (&streams, "t:65537: over the limit of 65536 streams"),
        (
            "id,size\n",
            "t:1: expected `a ID BYTES STREAM`, `u ID STREAM`, `f ID` or `t`, found `id,size`; an RMM log",
        ),
        ("A title\nAction,Size\n", "t:2: no column pointer"),
        (&rmm("allocate,0x10,1,024,0"), "t:2: the header has 4 fields, but"),
        (&rmm("allocate,0x10,1.05E+06,0"), "t:2: the size `1.05E+06` is in scientific notation"),
        (&rmm("allocate,0x10,1\n"), "t:2: the header has 4 fields, but `allocate,0x10,1` has 3"),
        (&rmm("grow,0x10,1,0"), "t:2: expected `allocate`, `free`"),
        (&rmm("allocate,0xZ,1,0"), "t:2: the pointer `0xZ`"),
        (&rmm("allocate,0x10,1,0\nfree,0x10,1,0\nfree,0x10,1,0"), "t:4: this block is not live"),
    ] {
        let message = refusal(file.as_bytes());
        assert!(message.starts_with(start), "{message}");
    }
}

#[test]
fn a_file_of_another_kind_is_named() {
    for (file, kind) in [
        (&b"PK\x03\x04"[..], "workbook"),
        (b"\xfd7zXZ\0", "xz"),
        (b"<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
    ] {
        assert!(refusal(file).contains(kind), "{kind}");
    }
}

#[test]
fn an_rmm_log_saved_by_pandas_or_a_spreadsheet_reads_as_the_clean_one() {
    let each_line = |edit: fn(&str) -> String| RMM_LOG.lines().map(edit).collect::<String>();
    for file in [
        RMM_LOG.replace(",512,", ",512.0,").replace(",4096,", ",4096.0,").replace(",0\n", ",0.0\n"),
        RMM_LOG.replace("33554432", "\"33,554,432\"").replace("50331648", "5.0331648E+07"),
        format!("A log of one run, by size and stream\n,,,,,\n\n{RMM_LOG},,,,,\n"),
        format!("Size,Stream\n{RMM_LOG}"),
        format!("sep=,\n{RMM_LOG}"),
        format!("sep=;\n{}", RMM_LOG.replace(',', ";").replace(";1000;", ";1000,00;")),
        RMM_LOG.to_uppercase(),
        RMM_LOG.replace(",free", ",\"free"),
        RMM_LOG.replace(',', "\t").replace('\n', "\n\t"),
        each_line(|line| format!("\t{}\n", line.replace(',', "\t"))),
        each_line(|line| format!("{line},\"a note, quoted\"\n")),
        each_line(|line| format!("\"{line}\"\n")),
    ] {
        assert_eq!(read(&file).unwrap().ops, read(RMM_LOG).unwrap().ops, "{file}");
    }
}

#[test]
fn the_per_thread_stream_is_one_stream_for_each_thread() {
    let rows = [(7, 2), (8, 2), (7, 2), (7, 0), (8, 0)].into_iter().zip(1..);
    let rows = rows.map(|((thread, stream), at)| format!("{thread},allocate,{at},1,{stream:#x}\n"));
    let rows: String = rows.collect();
    let ops = |first| read(format!("{first},Action,Pointer,Size,Stream\n{rows}")).unwrap().ops;
    let on = |streams: [u16; 5]| (0..).zip(streams).map(|(slot, stream)| alloc(slot, 1, stream));
    assert_eq!(ops("Thread"), on([0, 1, 0, 2, 2]).collect::<Vec<_>>());
    assert_eq!(ops("Other"), on([0, 0, 0, 1, 1]).collect::<Vec<_>>());
}

#[test]
fn any_number_of_threads_may_use_the_per_thread_stream() {
    let rows: String = (1..=70_000).map(|id| format!("{id},allocate,{id},1,0x2\n")).collect();
    let trace = read(format!("Thread,Action,Pointer,Size,Stream\n{rows}")).unwrap();
    assert_eq!((trace.ops.len(), trace.streams), (70_000, 1 << 15));
}

#[test]
fn a_file_cut_at_any_byte_keeps_its_whole_lines() {
    let recorded =
        "# vmpool trace 3\na 1 8 3\nf 1\nt\na 120 4096 13\na 121 512 13\nu 121 14\nf 120\nt\n";
    for (file, whole_lines) in [(recorded, 2), (&recorded.to_uppercase(), 2), (RMM_LOG, 3)] {
        let start: usize = file.split_inclusive('\n').take(whole_lines).map(str::len).sum();
        for length in start..file.len() {
            let last_line = file[..length].rfind('\n').unwrap() + 1;
            let (cut, whole) = (read(&file[..length]).unwrap(), read(&file[..last_line]).unwrap());
            assert!(cut.ops.starts_with(&whole.ops), "{length}");
            let is_left_out = cut.notes.iter().any(|note| note.ends_with("cut short"));
            assert!(!is_left_out || cut.ops == whole.ops, "{length}");
        }
    }
    assert_eq!(read("a 12 8 0\nf 1").unwrap().notes, ["left out line 2, which is cut short"]);
    assert_eq!(read("a 12 8 0\nf 12").unwrap().ops, [alloc(0, 8, 0), free(0)]);
    assert!(refusal(&b"a 12 8 0\nf 1\n"[..]).starts_with("t:2: this block is not live"));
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
        let (mut live, mut owners, mut peak) = ([None; 12], [0; 12], 0);
        for &(id, bytes, stream) in &steps {
            if live[id as usize].is_none() {
                owners[id as usize] = stream;
            }
            let stream = owners[id as usize];
            live[id as usize] = live[id as usize].xor(Some(bytes));
            peak = live.iter().flatten().sum::<u64>().max(peak);
            let (line, action) = match live[id as usize] {
                Some(_) => (format!("a {id} {bytes} {stream}\n"), "allocate"),
                None => (format!("f {id}\n"), "free"),
            };
            text += &line;
            log += &format!("{action},{id:#x},{bytes},{stream:#x}\n");
        }
        let trace = read(text).unwrap();
        prop_assert_eq!(trace.peak_live, peak);
        prop_assert_eq!(trace.ops.len(), steps.len());
        prop_assert_eq!(trace.ops, read(log).unwrap().ops);
    }
}
