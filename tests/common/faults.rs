//! Fails each driver call of an operation in turn.

use vmpool::Result;
use vmpool::testing::Probe;

/// Runs a `case` that sets up its own pool for each n, until the nth call is never reached, and
/// returns that n. Each run must give back all that it had from the driver.
pub fn each_call(case: impl Fn(&Probe, u64)) -> u64 {
    let is_last = |&n: &u64| {
        let probe = Probe::new();
        case(&probe, n);
        assert_eq!(probe.open_handles(), 0, "call {n}");
        probe.failures() == 0
    };
    let calls = (0..).find(is_last).unwrap();
    assert!(calls > 0, "the operation made no call");
    calls
}

/// Fails the nth call of `operation`, and says whether the operation failed with it.
pub fn fails(probe: &Probe, n: u64, operation: impl FnOnce() -> Result<()>) -> bool {
    probe.fail_nth(n);
    let outcome = operation();
    probe.heal();
    let expect_ours = |error: &vmpool::Error| {
        assert!(error.to_string().ends_with(" failed: CUDA_ERROR_UNKNOWN (999)"), "{n}: {error}");
    };
    outcome.inspect_err(expect_ours).is_err()
}
