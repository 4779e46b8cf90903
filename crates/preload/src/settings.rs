//! The flags of `vmpool run`.

pub use vmpool_settings::RunSettings as Settings;
