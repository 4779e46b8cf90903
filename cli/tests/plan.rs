//! `vmpool plan`, run as a user runs it.

mod common;

use common::Desk;
use serde_json::{Value, json};

const PLAIN: &str = "id,lower,upper,size\nscan,0,2,4096\nfilter,1,3,1024\nsort,2,4,4096\n";

fn plan(contents: impl AsRef<[u8]>) -> Value {
    Desk::new().with("t", contents).json(&["plan", "t"])
}

#[track_caller]
fn assert_refused(contents: impl AsRef<[u8]>, cause: &str) {
    Desk::new().with("t", contents).fails(&["plan", "t"], 2, cause);
}

#[test]
fn json_has_the_peak_the_bound_and_an_offset_for_each_id() {
    let offsets = json!({"scan": 1024, "filter": 0, "sort": 1024});
    let expected = json!({"peak_bytes": 5120, "lower_bound_bytes": 5120, "offsets": offsets});
    assert_eq!(plan(PLAIN), expected);
}

#[test]
fn minimallocs_other_names_are_read_and_its_end_is_inclusive() {
    let inclusive = "scan,0,1,4096\nfilter,1,2,1024\nsort,2,3,4096\n";
    assert_eq!(plan(format!("buffer,start,end,size\n{inclusive}")), plan(PLAIN));
    assert_eq!(plan(PLAIN.replace("id,lower", "Buffer_ID,Begin")), plan(PLAIN));
    assert_eq!(plan("id,start,end,size\na,1,1,8\nb,1,1,8\n")["peak_bytes"], 16);
}

#[test]
fn the_usual_names_win_over_the_others() {
    let beside = PLAIN.replace('\n', ",x,9,9\n").replacen("x,9,9", "buffer,start,end", 1);
    assert_eq!(plan(beside), plan(PLAIN));
    assert_eq!(plan(format!("buffer,start,end,size\n{PLAIN}")), plan(PLAIN));
}

#[test]
fn offsets_and_gaps_are_left_out_and_a_note_says_what_that_means() {
    let file = PLAIN.replace('\n', ",1-2,0\n").replacen("1-2,0", "gaps,offset", 1);
    assert_eq!(plan(&file), plan(PLAIN));
    let notes = Desk::new().with("t", file).notes(&["plan", "t"]);
    assert!(notes.contains("`offset`: no buffer keeps its place"), "{notes}");
    assert!(notes.contains("`gaps`: buffers keep their bytes"), "{notes}");
}

#[test]
fn the_table_starts_with_the_peak() {
    let text = Desk::new().with("t", PLAIN).text(&["plan", "t", "--time-limit", "0"]);
    assert!(text.starts_with("peak         5120 bytes (5.00 KiB)\n"), "{text}");
    assert!(text.contains("\n     0  filter\n"), "{text}");
}

#[test]
fn alignment_is_honoured_and_a_blank_one_is_one() {
    let plan = plan("id,lower,upper,size,alignment\na,0,1,10,64\nb,0,1,100,64\n#3,0,1,54,\n");
    assert_eq!(plan["offsets"], json!({"a": 0, "#3": 10, "b": 64}));
}

#[test]
fn files_as_spreadsheets_save_them_give_the_same_plan() {
    let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let texts = [
        format!("\u{feff}{}", PLAIN.replace('\n', "\r\n")),
        PLAIN.replace('\n', "\r"),
        format!("sep=;\n{}", PLAIN.replace(',', ";")),
        format!("\"{}", PLAIN.trim().replace(',', "\", \"").replace('\n', "\"\n\"")) + "\"",
        format!("A 5\" title, by id, size\n,,,\n\n{PLAIN},,,\n# the end\nID,lower,upper,size\n"),
        PLAIN.replace('\n', ",,\n").replace("4096", "\"4,096\"").replace("1024", "1024.00"),
        "SIZE|Upper| Id |note|lower\n4096|2|scan|\"a\nb\"|0\n1024|3|filter||1\n4096|4|sort||2"
            .into(),
    ];
    let mut files = texts.map(String::into_bytes).to_vec();
    files.push(utf16(format!("\u{feff}{}", PLAIN.replace(',', "\t"))));
    files.push(utf16(PLAIN.into()));
    files.push([b"Gr\xf6\xdfen\n", PLAIN.as_bytes()].concat());
    for file in files {
        assert_eq!(plan(&file), plan(PLAIN), "{}", String::from_utf8_lossy(&file));
    }
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    for (row, cause) in [
        ("scan,4,5,1", "the id `scan` is already used on line 2"),
        ("Total,3,9,9216", "`Total` adds up the rows above"),
        (",4,5,1", "the row has no value for id"),
        ("x,4,5", "the row has no value for size"),
        ("x,4,4,1", "the lifetime [4, 4) is empty"),
        ("x,-4,5,1", "lower `-4` is negative, and steps count from 0: add the same number"),
        ("x,4,(5),1", "upper `(5)` is negative, and steps count from 0"),
        ("#x,-5,-4,-1", "lower `-5` is negative"),
        ("#N/A,#N/A,#N/A,#N/A", "lower `#N/A` is not a whole number"),
        ("x,4,5,1.5", "size `1.5` is not a whole number"),
        ("x,4,5,1,024", "`024` lies beyond the header's last column"),
        ("x,4,5,18446744073709551615", "the sizes and alignments add up to more than 2^62"),
        ("x,4,5,\"1\ny,4,5,1", "a quote is opened and never closed"),
    ] {
        let file = format!("{PLAIN}\n{row}\n").replace('\n', "\r\n");
        assert_refused(file, &format!(":6: {cause}"));
    }
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    let files: [(&[u8], &str); 12] = [
        (b"", "the file is empty"),
        (b"a,0,1,8\n", "found no header"),
        (b"id,lower,upper,size\n", "holds no buffers"),
        (b"id,lower,upper,size\n,,,\n# none\n", "holds no buffers"),
        (b"id,lower,last,size\n", ":1: the header has no column upper"),
        (b"id,begin,start,upper,size\n", "the column lower twice"),
        (b"id,lower,end,size\na,0,18446744073709551615,1\n", ":2: the step after end does not fit"),
        (b"id,lower,upper,size,Size\n", "the column size twice"),
        (b"id,lower,upper,size,alignment (B)\n", "is the alignment, name it so"),
        (b"id,lower,upper,size,alignment\na,0,1,8,0\n", ":2: an alignment must be at least 1"),
        (b"id,lower,upper,size\ncaf\xe9,0,1,8\n", "is not UTF-8"),
        (b"PK\x03\x04", "save the sheet as CSV"),
    ];
    for (file, cause) in files {
        assert_refused(file, cause);
    }
    let desk = Desk::new().with("t", PLAIN);
    desk.fails(&["plan", "no-such.csv"], 2, "no-such.csv: ");
    for limit in ["-1", "nan", "soon"] {
        desk.fails(&["plan", "t", "--time-limit", limit], 2, "expected seconds");
    }
}

#[test]
fn the_limits_on_a_file_are_enforced() {
    let desk = Desk::new();
    std::fs::File::create(desk.path("t")).unwrap().set_len((256 << 20) + 1).unwrap();
    desk.fails(&["plan", "t"], 2, "larger than 256 MiB");

    let rows: String = (0..=1_000_000).map(|id| format!("{id},0,1,1\n")).collect();
    assert_refused(format!("id,lower,upper,size\n{rows}"), "more than 1000000 buffers");
}
