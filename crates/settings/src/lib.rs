//! The settings that vmpool's command, preloaded library and Python package must read alike.
//!
//! This is not a stable interface.

mod run;
mod size;

pub use run::RunSettings;
pub use size::parse_size;
