//! What this library writes to standard error.

use std::fmt::{self, Display};
use std::io::{self, Write};

/// Writes one line with one system call, so that processes do not mix theirs.
pub fn say(text: impl Display) {
    _ = io::stderr().write_all(format!("vmpool: {text}\n").as_bytes());
}

/// As [`say`], the first time that this place in the code is reached.
macro_rules! say_once {
    ($($text:tt)*) => {{
        static SAID: std::sync::Once = std::sync::Once::new();
        SAID.call_once(|| $crate::report::say(format_args!($($text)*)));
    }};
}

pub(crate) use say_once;

/// What `--report` tells of one pool.
pub struct Report {
    pub device: u32,
    pub served: u64,
    pub left_to_driver: u64,
    pub peak_live: usize,
    pub stats: vmpool::Stats,
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, served, left_to_driver, peak_live, stats } = self;
        let [live, held] = [peak_live, &stats.peak_held].map(|&it| it as f64 / f64::from(1 << 20));
        writeln!(f, "process {}, device {device}", std::process::id())?;
        writeln!(f, "  allocations  {served} from the pool, {left_to_driver} left to the driver")?;
        writeln!(f, "  peak         {live:.2} MiB live, {held:.2} MiB held")?;
        write!(f, "  at the end   {stats}")
    }
}
