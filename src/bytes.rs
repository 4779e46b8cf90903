//! Byte counts as people read them.

use std::fmt;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;

/// Prints a count in the largest binary unit that it fills.
#[derive(Clone, Copy)]
pub(crate) struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
        match units.into_iter().find(|&(unit, _)| self.0 >= unit) {
            Some((unit, name)) => f.pad(&format!("{:.2} {name}", self.0 as f64 / unit as f64)),
            None => f.pad(&format!("{} B", self.0)),
        }
    }
}
