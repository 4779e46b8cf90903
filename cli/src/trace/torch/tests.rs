//! Both of PyTorch's formats on good, wrong and hostile files. `make.py` writes the fixtures.

use std::io::{self, Read};
use std::path::Path;

use crate::trace::tests::{alloc, free, gzip, read, refusal};
use crate::trace::{Gap, Trace};

const MIB: u64 = 1 << 20;

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/fixtures/torch/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn on_device(name: &str, device: u64) -> Trace {
    Trace::load(Path::new("t"), &fixture(name)[..], 0, Some(device)).unwrap()
}

/// The device, and the most that PyTorch reserved there.
fn torch(trace: &Trace) -> Option<(u64, u64)> {
    trace.torch.device.zip(trace.torch.peak_reserved)
}

/// A protocol 4 pickle of these opcodes.
fn pickle(parts: &[&[u8]]) -> Vec<u8> {
    [b"\x80\x04", &parts.concat()[..], b"."].concat()
}

/// A profile with one event on device 0 for each address and signed size, and no totals.
fn profile(events: &[(u64, i64)]) -> String {
    let event = |(address, bytes): &(u64, i64)| {
        let args = format!(r#""Device Type":1,"Device Id":0,"Addr":{address},"Bytes":{bytes}"#);
        format!(r#"{{"name":"[memory]","ts":0,"args":{{{args}}}}}"#)
    };
    format!("[{}]", events.iter().map(event).collect::<Vec<_>>().join(","))
}

#[test]
fn a_snapshot_starts_with_its_older_blocks_and_frees_on_completion() {
    let trace = on_device("history.pickle", 1);
    let older = [alloc(0, 8 * MIB - 3, 0), alloc(1, 12 * MIB, 0)];
    let events =
        [alloc(2, 64 * MIB, 1), free(1), alloc(1, 6 * MIB, 0), free(2), alloc(2, 34 * MIB, 0)];
    assert_eq!(trace.ops, [&older[..], &events].concat());
    assert_eq!((trace.peak_live, torch(&trace)), (84 * MIB - 3, Some((1, 124 * MIB))));
    assert_eq!([trace.locate(1), trace.locate(4)], ["t: the start", "t: event 7"]);
    let refusal = trace.torch.refusal.unwrap();
    assert_eq!((refusal.event, refusal.after_ops, refusal.reserved_bytes), (10, 6, 60 * MIB));
    assert_eq!((trace.torch.releases, trace.torch.reserved_before), (vec![6], 20 * MIB));
}

#[test]
fn a_history_without_completions_frees_on_request() {
    let events = [free(1), free(2), alloc(2, 6 * MIB, 0), alloc(1, 34 * MIB, 0), free(2)];
    assert_eq!(on_device("only_requests.pickle", 1).ops[3..], events);
}

#[test]
fn a_snapshot_without_history_is_its_live_blocks() {
    for name in ["no_history.pickle", "segments.pickle"] {
        let trace = on_device(name, 1);
        let blocks = [alloc(0, 8 * MIB - 3, 0), alloc(1, 6 * MIB, 0), alloc(2, 34 * MIB, 0)];
        assert_eq!((&trace.ops[..], torch(&trace)), (&blocks[..], Some((1, 60 * MIB))));
        assert_eq!(trace.torch.gaps, [Gap::NoHistory]);
    }
}

#[test]
fn the_fullest_device_is_taken_unless_another_is_asked_for() {
    let trace = read(fixture("no_history.pickle")).unwrap();
    assert_eq!(torch(&trace), Some((1, 60 * MIB)));
    assert!(trace.notes[0].starts_with("of devices 0, 1, took the one with the most live:"));
    assert_eq!(on_device("history.pickle", 0).ops, [alloc(0, 1000, 0)]);
    assert_eq!(torch(&on_device("profile.json", 3)), Some((3, 2 * MIB)));
}

#[test]
fn a_device_that_ran_out_of_memory_is_taken_before_a_fuller_one() {
    let json = String::from_utf8(fixture("profile.json")).unwrap();
    let trace = read(json.replace("\"Bytes\": 1048576,", "\"Bytes\": 1048576000,")).unwrap();
    assert_eq!(trace.torch.device, Some(0));
    assert!(trace.notes[0].starts_with("of devices 0, 3, took the one that ran out of memory:"));
}

#[test]
fn a_profile_is_put_in_order_and_starts_with_what_was_live() {
    let trace = read(fixture("profile.json")).unwrap();
    let older = [alloc(0, 20 * MIB, 0), alloc(1, 10 * MIB, 0)];
    let events = [alloc(2, 40 * MIB, 0), free(1), free(2), alloc(2, 44 * MIB, 0)];
    assert_eq!(trace.ops, [&older[..], &events].concat());
    assert_eq!((trace.peak_live, torch(&trace)), (70 * MIB, Some((0, 100 * MIB))));
    assert_eq!(trace.locate(2), "t: event 3");
    assert_eq!(trace.torch.refusal.unwrap().requested_bytes, 900 * MIB);
}

#[test]
fn a_profile_is_late_if_memory_was_reserved_though_none_was_live() {
    let gaps = |reserved: u64| {
        let totals = format!(r#""Total Allocated":512,"Total Reserved":{reserved},"Addr""#);
        read(profile(&[(8, 512)]).replace("\"Addr\"", &totals)).unwrap().torch.gaps
    };
    assert_eq!((gaps(2 * MIB), gaps(900 * MIB)), (vec![], vec![Gap::LateStart]));
}

#[test]
fn what_a_profile_counts_but_does_not_list_is_no_saving() {
    let json = String::from_utf8(fixture("profile.json")).unwrap();
    let more = json.replace(&(64 * MIB).to_string(), &(95 * MIB).to_string());
    let savings = [json, more].map(|file| read(file).unwrap().torch.saving(70 * MIB));
    assert_eq!(savings, [Some(20 << 20), Some(5 << 20)]);
}

#[test]
fn a_private_pool_is_a_block_from_when_each_part_of_it_was_made() {
    let trace = read(fixture("graph.pickle")).unwrap();
    let ops = [alloc(0, 40 * MIB, 0), free(0), alloc(0, 20 * MIB, 0), alloc(1, 40 * MIB, 0)];
    assert_eq!(trace.ops[..4], ops);
    assert_eq!(trace.ops[4..], [alloc(2, 20 * MIB, 0), alloc(3, 10 * MIB, 0)]);
}

#[test]
fn lost_events_are_made_up_for_and_counted() {
    let trace = read(profile(&[(8, 512), (8, 1024), (8, -1024), (8, -1024)])).unwrap();
    assert_eq!(trace.ops, [alloc(0, 512, 0), free(0), alloc(0, 1024, 0), free(0)]);
    assert_eq!(trace.notes, ["events whose allocation or free the file lacks: 2"]);
    assert_eq!((trace.torch.unseen, trace.torch.peak_reserved), (1024, None));
    assert_eq!(trace.torch.gaps, [Gap::LostEvents, Gap::NoReserve]);
}

#[test]
fn how_a_file_was_saved_does_not_matter() {
    let (snapshot, json) = (fixture("history.pickle"), fixture("profile.json"));
    let text = String::from_utf8(json.clone()).unwrap();
    let latin_1 = |byte| if byte == b'~' { 0xe4 } else { byte };
    for (clean, form) in [
        (&snapshot, gzip(&snapshot)),
        (&snapshot, fixture("protocol2.pickle")),
        (&json, gzip(&json)),
        (&json, text.replace("many", "m~ny").replace("aten", "~").bytes().map(latin_1).collect()),
        (&json, format!("\u{feff}\n {}", text.replace(", ", ",\r\n\t")).into()),
        (&json, format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
    ] {
        assert_eq!(read(form).unwrap().ops, read(clean).unwrap().ops);
    }
}

#[test]
fn a_pickle_that_names_code_is_refused() {
    let mut files = vec![
        fixture("code.pickle"),
        gzip(fixture("code.pickle")),
        b"cbuiltins\nprint\n(S'hello'\ntR.".to_vec(),
    ];
    files.extend(b"c\x93Rbio\x81\x92\x82\x83\x84PQ".map(|opcode| pickle(&[b"})", &[opcode]])));
    for file in files {
        assert!(refusal(&file[..]).starts_with("t: this pickle names code ("), "{file:?}");
    }
}

#[test]
fn a_frame_whose_line_is_unknown_changes_nothing() {
    let whole = fixture("history.pickle");
    // A new first key, whose value is the 2^64 - 1 that PyTorch writes for such a line.
    let start = whole.iter().position(|&byte| byte == b'(').unwrap() + 1;
    let entry = [&b"X\x04\0\0\0line\x8a\x09"[..], &[0xFF; 8], &[0]].concat();
    let changed = [&whole[..start], &entry, &whole[start..]].concat();
    assert_eq!(read(changed).unwrap().ops, read(whole).unwrap().ops);
}

#[test]
fn sharing_never_expands() {
    // Its `extra` would be 10^30 strings.
    let clean = read(fixture("history.pickle")).unwrap();
    assert_eq!(read(fixture("laughs.pickle")).unwrap().ops, clean.ops);

    // A string of 1 MiB and a list of a million, each memoized and then used a million times.
    let (start, uses) = (b"}(\x8c\x08segments]\x8c\x01x](", b"h\0h\x01".repeat(1 << 20));
    let string = [&b"X\0\0\x10\0"[..], &[b'a'; 1 << 20], b"\x94"].concat();
    let list = [&b"]\x94("[..], &b"K\0".repeat(1 << 20), b"e", &[0x94; 1 << 20]].concat();
    let file = pickle(&[start, &string, &list, &uses, b"eu"]);
    assert_eq!(refusal(&file[..]), "t: holds no allocations on any GPU");
}

#[test]
fn a_wrong_pickle_is_refused_with_its_cause() {
    let segments = b"}\x8c\x08segments";
    let entry = b"]s\x8c\x0ddevice_traces]]}\x8c\x06action\x8c\x05allocsaas";
    let long = [&b"X\0\0\x01\0"[..], &[b'\n'; 1 << 16]].concat();
    for (file, cause) in [
        (pickle(&[b"}"]), "not a PyTorch memory snapshot: missing field `segments`"),
        (pickle(&[segments, b"]K\x07as"]), "segments[0]: invalid type: integer `7`"),
        (pickle(&[segments, &long, b"s"]), "segments: invalid type: string"),
        (pickle(&[segments, entry]), "device 0: event 1 needs both `addr` and `size`"),
        (fixture("repeated.pickle"), "device_traces[1]: invalid type: None, or a value that is"),
        (fixture("history.pickle").repeat(2), "more after the end of the pickle"),
        (pickle(&[b"h\x05"]), "the pickle is damaged"),
        (pickle(&[b"]2"]), "the opcode 0x32"),
        (b"(dp0\nVsegments\n".to_vec(), "older than protocol 2"),
        (pickle(&[b"\x8d\xff\xff\xff\xff\xff\xff\xff\xff"]), "over the limit of 100000000 values"),
        (pickle(&[&b"(t".repeat(1 << 20)]), "over the limit of 100000000 values"),
    ] {
        let message = refusal(&file[..]);
        assert!(message.contains(cause) && message.len() < 400, "{message}");
    }
}

#[test]
fn a_pickle_may_nest_32_levels_and_no_more() {
    let nested = |levels: usize| {
        let lists = [b"]".repeat(levels), b"a".repeat(levels - 1)].concat();
        refusal(&pickle(&[b"}\x8c\x08segments]s\x8c\x01x", &lists, b"s"])[..])
    };
    let too_deep = "t: the pickle is nested over the limit of 32 levels";
    assert_eq!(nested(32), "t: holds no allocations on any GPU");
    assert_eq!([nested(33), nested(1 << 20)], [too_deep; 2]);
    for opcode in [b'(', 0x85] {
        assert_eq!(refusal(b"\x80\x04N".chain(io::repeat(opcode))), too_deep);
    }
}

#[test]
fn wrong_json_is_refused_with_its_cause() {
    let one = profile(&[(8, 512)]);
    for (file, cause) in [
        ("{}", "not a PyTorch profiler trace: missing field `traceEvents`"),
        (r#"{"traceEvents": [{"name": "aten::add"}]}"#, "and `profile_memory=True`"),
        (&one.replace("Type\":1", "Type\":0"), "t: holds CPU memory alone"),
        (&one.replace("Type\":1", "Type\":12"), "t: holds memory of device type 12"),
        (r#"[{"args": {"device": N/A}}]"#, "such faults, as a bare `N/A`"),
        (r#"[{"name": "C:\Users"}]"#, "not valid JSON: invalid escape at line 1"),
        ("[[1, 2], [[0, 512], [512, 0]]]", "as `export_memory_timeline` writes"),
        ("[\n [-1, 1, 512, 3]]", "as `export_memory_timeline` writes"),
        ("[[], []]", "as `export_memory_timeline` writes"),
        (r#"{"segments": []}"#, "save a memory snapshot with `pickle.dump`"),
        (&one.replace("512", "\"512\""), "event 1: `args`: invalid type: string \"512\""),
        (&one.replace("Addr", "Place"), "have no `Addr`, as in old releases of PyTorch"),
        (&one.replace("\"ts\"", "\"t\""), "event 1: there is no `ts`"),
        (&one.repeat(2), "trailing characters"),
        (&profile(&[(8, i64::MIN)]), "the start: 9223372036854775808 bytes is over the limit"),
        (&"[".repeat(1 << 20), "not a PyTorch profiler trace"),
        (&r#"{"traceEvents":"#.repeat(1 << 16), "recursion limit"),
    ] {
        let message = refusal(file.as_bytes());
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn endless_json_is_refused() {
    for (start, byte) in [("{\"", b'a'), ("{\"x\":", b'['), ("[{\"args\":", b'['), ("[{}", b' ')] {
        let message = refusal(start.as_bytes().chain(io::repeat(byte)));
        assert!(message.contains("over the limit of 16 MiB"), "{message}");
    }
}

#[test]
fn a_file_cut_at_any_byte_is_refused() {
    for name in ["history.pickle", "profile.json"] {
        let whole = fixture(name);
        for length in 2..whole.trim_ascii_end().len() {
            let message = refusal(&whole[..length]);
            let ends_in_a_number = b".-".contains(&whole[length - 1]);
            assert!(message.contains("cut short") || ends_in_a_number, "{name} {length}");
        }
        let packed = gzip(whole);
        assert!(refusal(&packed[..packed.len() - 1]).contains("gzip"), "{name}");
    }
}
