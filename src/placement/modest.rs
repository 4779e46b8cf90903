//! Gathers modest blocks, so that they pin few granules when they outlive their large neighbours.
//!
//! A modest block that would follow a large one leaves a hole before it, for more of its size. Large
//! blocks do not fit there, and best fit sends the next modest ones to it.

use super::span::{Span, round_up};

/// The longest block that counts as modest.
#[inline]
pub fn most(granule: usize) -> usize {
    granule / 2
}

/// Where a modest block of `len` bytes starts in a free range. `before` is the length of what its
/// stream has just before that range.
#[inline]
pub fn start(range: Span, is_top: bool, before: usize, len: usize, granule: usize) -> usize {
    // Blocks of this size fill the hole exactly, and together end just before a granule does.
    let room = round_up(range.start + granule, granule) - range.start;
    let is_long = is_top || range.len >= 2 * granule;
    range.start + if is_long && before >= granule { (room / len - 1) * len } else { 0 }
}
