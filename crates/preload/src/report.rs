//! What this library writes to standard error.

use std::fmt::Display;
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
