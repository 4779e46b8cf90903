//! What the pool has done since its last trim, and what that allows it to do next.
//!
//! Any release of all free chunks counts as a trim, also that of a shortage or a sleep.

use crate::tuning::{
    GROWTH_SLACK, MAPPINGS_PER_GRANULE, MIN_GRANULES, REGROWTH_SLACK, SEARCHES_PER_MAPPING,
    WINDOWS_TO_SETTLE,
};

#[derive(Default)]
pub struct History {
    is_coarse: bool,
    /// The chunks that splits and windows have mapped, and the blocks that searched for a place.
    mappings: usize,
    searches: usize,
    /// A large chunk could not be split, since the GPU was too far behind.
    was_busy: bool,
    /// The peak in use before the last few trims.
    earlier_peak: usize,
    /// The peak in use when it last rose much, and the windows made since, with their bytes.
    peak: usize,
    windows: usize,
    stitched: usize,
    /// The memory that has been set aside, and whether a window has been made since the last was.
    aside: usize,
    has_stitched_since: bool,
}

impl History {
    /// Starts again. `peak` is the most that was in use since the last trim.
    pub fn note_trim(&mut self, peak: usize) {
        // It fades slowly, as programs often trim twice in a row, or after a short iteration.
        let earlier_peak = peak.max(self.earlier_peak - self.earlier_peak / REGROWTH_SLACK);
        *self = Self { is_coarse: true, earlier_peak, ..Self::default() };
    }

    /// Whether the pool is *coarse*, and makes as few chunks as will do. A program that has trimmed is likely to trim again,
    /// and would pay for granules each time.
    pub fn is_coarse(&self) -> bool {
        self.is_coarse
    }

    /// Sizes that never repeat make a coarse pool search, split and stitch for ever. So it stops being coarse
    /// once that has cost as much as granules for the `peak` would. Says whether it has just ended.
    pub fn end_coarse_if_costly(&mut self, peak: usize, granule: usize) -> bool {
        let granules = (peak.max(self.earlier_peak) / granule).max(MIN_GRANULES);
        let cost = self.mappings + self.searches / SEARCHES_PER_MAPPING;
        let ends = self.is_coarse && cost > granules * MAPPINGS_PER_GRANULE;
        if ends {
            *self = Self { earlier_peak: self.earlier_peak, aside: self.aside, ..Self::default() };
        }
        ends
    }

    /// A block had neither its first choice nor a hint.
    pub fn note_search(&mut self) {
        self.searches += 1;
    }

    /// A split or a window has mapped this many chunks.
    pub fn note_mappings(&mut self, count: usize) {
        self.mappings += count;
    }

    pub fn note_busy(&mut self) {
        self.was_busy = true;
    }

    pub fn was_busy(&self) -> bool {
        self.was_busy
    }

    /// A window has been made for `len` bytes.
    pub fn note_stitch(&mut self, peak: usize, len: usize) {
        // While the peak rises, stitching is part of the pool's growth, which ends by itself.
        if peak > self.peak + self.peak / GROWTH_SLACK {
            (self.peak, self.windows, self.stitched) = (peak, 0, 0);
        }
        self.windows += 1;
        self.stitched += len;
        self.has_stitched_since = true;
    }

    pub fn note_aside(&mut self, len: usize) {
        self.aside += len;
        self.has_stitched_since = false;
    }

    /// The peak to measure growth against, when the peak so far is `peak`.
    pub fn expected(&self, peak: usize) -> usize {
        self.earlier_peak.clamp(peak, peak + peak / REGROWTH_SLACK)
    }

    /// How much more the pool may hold to end stitching. Sizes that never repeat never find their
    /// windows again, so this grows with each window once they have mapped more than `held`. A
    /// coarse pool's windows are too cheap for that.
    pub fn earned(&self, held: usize) -> usize {
        let is_due = self.windows >= WINDOWS_TO_SETTLE && !self.is_coarse;
        if is_due { self.stitched.saturating_sub(held) } else { 0 }
    }

    /// Whether windows have mapped more than the peak in use, with that peak steady.
    pub fn is_stitching_costly(&self) -> bool {
        self.stitched > self.peak
    }

    /// Whether to set `len` more bytes aside, if they may come to `most` in all.
    pub fn may_set_aside(&self, len: usize, most: usize) -> bool {
        self.is_stitching_costly() && self.has_stitched_since && self.aside + len <= most
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn coarseness_lasts_from_a_trim_until_it_has_cost_as_much_as_granules() {
        let mut history = History::default();
        assert!(!history.is_coarse());
        history.note_trim(2000);
        history.note_mappings(3000);
        assert!(!history.end_coarse_if_costly(10, 2) && history.is_coarse());
        (0..SEARCHES_PER_MAPPING).for_each(|_| history.note_search());
        assert!(history.end_coarse_if_costly(10, 2) && !history.is_coarse());
    }
}
