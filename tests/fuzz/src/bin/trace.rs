//! Gives libFuzzer's inputs to the reader of traces.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    vmpool_fuzz::trace(file);
});
