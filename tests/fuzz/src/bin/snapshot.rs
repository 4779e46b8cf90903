//! Gives libFuzzer's inputs to the reader of PyTorch's snapshots.

#![no_main]

libfuzzer_sys::fuzz_target!(|opcodes: &[u8]| {
    vmpool_fuzz::snapshot(opcodes);
});
