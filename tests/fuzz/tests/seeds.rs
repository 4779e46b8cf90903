//! A short, repeatable run of each target on damaged copies of its seeds.

use std::fs;
use std::io::Read;

use flate2::{Compression, read::GzEncoder};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

#[rustfmt::skip]
const SPLINTERS: &[&[u8]] = &[
    b"", b",", b";", b"\t", b"\"", b"\n", b"\r", b" ", b"#", b".", b"-", b"e", b"0", b"\0",
    b"\xff\xfe", b"\xef\xbb\xbf", b"\xc3", b"id", b"size", b"18446744073709551615",
    b"4611686018427380000", b"c,0,9,7,3\n", b"[", b"{", b"(", b"]", b"a", b"h\x01", b"\x94",
];

fn seeds(target: &str) -> Vec<Vec<u8>> {
    let folder = fs::read_dir(format!("{}/seeds/{target}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut seeds: Vec<_> = folder.map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    seeds.sort();
    seeds
}

fn with_gzipped(mut files: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let mut packed = Vec::new();
    GzEncoder::new(&files[0][..], Compression::fast()).read_to_end(&mut packed).unwrap();
    files.push(packed);
    files
}

/// One of `files`, with a few of its bytes replaced.
fn damaged(files: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let inserted =
        prop_oneof![select(SPLINTERS).prop_map(Vec::from), any::<[u8; 1]>().prop_map(Vec::from)];
    let edits = prop::collection::vec((any::<Index>(), 0..6usize, inserted), 1..6);
    (select(files), edits).prop_map(|(mut file, edits)| {
        for (at, removed, inserted) in edits {
            let at = at.index(file.len() + 1);
            file.splice(at..file.len().min(at + removed), inserted);
        }
        file
    })
}

#[test]
fn every_seed_is_read() {
    assert!(with_gzipped(seeds("trace")).iter().all(|file| vmpool_fuzz::trace(file)));
    assert!(seeds("snapshot").iter().all(|file| vmpool_fuzz::snapshot(file)));
    assert!(seeds("plan").iter().all(|file| vmpool_fuzz::plan(file)));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_trace_is_refused_or_safe_to_replay(file in damaged(with_gzipped(seeds("trace")))) {
        vmpool_fuzz::trace(&file);
    }

    #[test]
    fn a_damaged_snapshot_is_refused_or_safe_to_replay(file in damaged(seeds("snapshot"))) {
        vmpool_fuzz::snapshot(&file);
    }

    #[test]
    fn a_damaged_table_gives_a_plan_or_a_short_message(file in damaged(seeds("plan"))) {
        vmpool_fuzz::plan(&file);
    }
}
