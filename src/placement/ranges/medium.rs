//! Gathers medium blocks, which are too large for a size class and have half a granule at most, so
//! that they pin few granules when they outlive their larger neighbours.
//!
//! A medium block that would follow a larger one leaves a hole before it, for more of its size. Larger
//! blocks do not fit there, and best fit sends the next medium ones to it.

use crate::span::{Span, round_up};

/// The longest block that counts as medium.
#[inline]
pub fn most(granule: usize) -> usize {
    granule / 2
}

/// Whether a medium block leaves a hole in a free range. `before` is the length of what its stream
/// has just before that range.
#[inline]
pub fn leaves_hole(before: usize, range: Span, is_top: bool, granule: usize) -> bool {
    before >= granule && (is_top || range.len >= 2 * granule)
}

/// `block`, moved along to leave a hole. Blocks of its size fill that exactly, and together they
/// end just before a granule does.
pub fn after_hole(block: Span, granule: usize) -> Span {
    let room = round_up(block.start + granule, granule) - block.start;
    Span { start: block.start + (room / block.len - 1) * block.len, ..block }
}
