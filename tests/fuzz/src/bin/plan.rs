//! Gives libFuzzer's inputs to the reader of plans.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    vmpool_fuzz::plan(file);
});
