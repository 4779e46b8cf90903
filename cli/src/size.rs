//! Byte counts as people read and write them.

use std::fmt;

use vmpool_settings::parse_size;

const UNITS: [&str; 5] = ["KiB", "MiB", "GiB", "TiB", "PiB"];

/// The granule of current cards. No pool can hold less.
pub const SMALLEST_LIMIT: u64 = 2 << 20;

/// Reads the most that a pool may hold.
pub fn parse_limit(text: &str) -> Result<usize, String> {
    match parse_size(text)? {
        ..SMALLEST_LIMIT => Err(format!("a pool needs at least {}", Bytes(SMALLEST_LIMIT))),
        bytes => Ok(bytes as usize),
    }
}

/// Displays a byte count in the largest binary unit that fits, such as `1.50 GiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl Bytes {
    /// Without decimals if they are zero, such as `80 GiB`.
    pub fn short(self) -> String {
        self.to_string().replace(".00", "")
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog(1024) as usize).min(UNITS.len());
        f.pad(&match power {
            0 => format!("{} B", self.0),
            _ => format!("{:.2} {}", self.0 as f64 / 1024f64.powi(power as i32), UNITS[power - 1]),
        })
    }
}

#[test]
fn bytes_display_in_binary_units() {
    let shown = [0, 1023, 1024, 3 << 29, u64::MAX].map(|bytes| Bytes(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "1.00 KiB", "1.50 GiB", "16384.00 PiB"]);
}
