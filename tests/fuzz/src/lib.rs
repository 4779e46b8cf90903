//! What must hold for any file at all: it is read soundly, or refused with a short message.
//!
//! Each target panics if that fails, and returns whether the file was read. `tests/fuzz/run` drives them
//! with libFuzzer, and `cargo test` with damaged copies of the seeds.

use std::path::Path;
use std::time::Duration;

use vmpool_cli::error::Error;
use vmpool_cli::lifetimes::Table;
use vmpool_cli::trace::{Op, Trace};

const NAME: &str = "input";

/// Reads `file` as a trace of any format.
pub fn trace(file: &[u8]) -> bool {
    Trace::read(Path::new(NAME), file).inspect(check_trace).inspect_err(check_refusal).is_ok()
}

/// Reads `opcodes` as a pickle, which spares a fuzzer from keeping the mark that starts one.
pub fn snapshot(opcodes: &[u8]) -> bool {
    trace(&[b"\x80\x04", opcodes].concat())
}

/// Reads `file` as a plan's table, and solves it.
pub fn plan(file: &[u8]) -> bool {
    Table::read(Path::new(NAME), file).inspect(check_table).inspect_err(check_refusal).is_ok()
}

/// Checks what the replay loop relies on, by replaying against a table of sizes.
fn check_trace(trace: &Trace) {
    let mut sizes = vec![None; trace.slots];
    let (mut live, mut peak) = (0, 0);
    for op in &trace.ops {
        match *op {
            Op::Alloc { slot, stream, bytes } => {
                assert!(usize::from(stream) < trace.streams);
                assert_eq!(sizes[slot as usize].replace(bytes), None);
                live += bytes;
            }
            Op::Use { slot, stream } => {
                assert!(usize::from(stream) < trace.streams && sizes[slot as usize].is_some());
            }
            Op::Free { slot } => live -= sizes[slot as usize].take().expect("the block is live"),
            Op::Trim => {}
        }
        peak = peak.max(live);
    }
    assert!(trace.slots > 0 && trace.lines.len() == trace.ops.len());
    assert_eq!(trace.peak_live, peak);
    assert!(trace.torch.peak_reserved.is_none_or(|reserved| reserved >= peak));
    assert!(trace.torch.releases.is_sorted());
    assert!(trace.torch.refusal.is_none_or(|refusal| refusal.after_ops <= trace.ops.len()));
    assert!(trace.survivors.iter().all(|&slot| sizes[slot as usize].take().is_some()));
    assert!(sizes.iter().all(Option::is_none));
}

fn check_table(table: &Table) {
    let plan = table.lifetimes.solve(Duration::from_millis(1)).expect("the plan passes its check");
    assert!(!table.ids.is_empty() && plan.offsets().len() == table.ids.len());
    assert!(plan.peak_bytes() >= plan.lower_bound_bytes());
}

/// A refusal is one short line that names the file and is safe to print.
fn check_refusal(error: &Error) {
    let message = error.to_string();
    assert_eq!(error.exit_code(), 2, "{message}");
    assert!(message.starts_with(NAME) && message.len() < 1000, "{message}");
    assert!(!message.contains(char::is_control), "{message:?}");
}
