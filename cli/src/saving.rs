//! What vmpool would save, beside what a file says that PyTorch reserved.

use serde::Serialize;
use vmpool_cli::size::Bytes;
use vmpool_cli::trace::Trace;

/// The keys that a file of PyTorch's adds to a report. They are `null` for any other.
#[derive(Serialize)]
pub struct Baseline {
    pub trace_device: Option<u64>,
    pub torch_peak_reserved_bytes: Option<u64>,
}

impl Baseline {
    pub fn of(trace: &Trace) -> Self {
        Self {
            trace_device: trace.torch.map(|torch| torch.device),
            torch_peak_reserved_bytes: trace.torch.and_then(|torch| torch.peak_reserved),
        }
    }

    /// `, from device 1`, or nothing.
    pub fn source(&self) -> String {
        self.trace_device.map(|device| format!(", from device {device}")).unwrap_or_default()
    }
}

/// How `held` compares with `reserved`, such as `1.00 GiB (25.0%) less`.
pub fn difference(held: u64, reserved: u64) -> String {
    let gap = held.abs_diff(reserved);
    let percent = 100.0 * gap as f64 / reserved as f64;
    match gap {
        0 => "the same".to_owned(),
        _ if held < reserved => format!("{} ({percent:.1}%) less", Bytes(gap)),
        _ => format!("{} ({percent:.1}%) more", Bytes(gap)),
    }
}

#[test]
fn a_loss_is_shown_as_plainly_as_a_saving() {
    assert_eq!(difference(3 << 30, 4 << 30), "1.00 GiB (25.0%) less");
    assert_eq!(difference(5 << 30, 4 << 30), "1.00 GiB (25.0%) more");
    assert_eq!(difference(4 << 30, 4 << 30), "the same");
}
