//! Sorts free ranges by length into bins, and finds the next bin in use in constant time.
//!
//! Each doubling of length is a row of 32 bins, so lengths in a bin differ by at most 3%.

use crate::span::UNIT;

const COLUMN_BITS: u32 = 5;
const COLUMNS: usize = 1 << COLUMN_BITS;
/// More than any length needs: with a power of two, an index takes no test.
const ROWS: usize = u64::BITS as usize;
const BINS: usize = ROWS * COLUMNS;

/// A bin after that of every length.
pub const LAST_BIN: usize = BINS - 1;

/// The end of a list.
pub const NIL: u32 = 0;

/// The bin for ranges of `len` bytes. Longer ranges never get an earlier bin.
#[inline]
pub fn bin_of(len: usize) -> usize {
    let units = len / UNIT;
    let shift = (units | COLUMNS).ilog2() - COLUMN_BITS;
    ((shift as usize) << COLUMN_BITS) + (units >> shift)
}

/// The head of each bin's list, and which lists are not empty.
pub struct Bins {
    rows: u64,
    columns: [u32; ROWS],
    heads: [u32; BINS],
}

impl Bins {
    pub fn new() -> Self {
        Self { rows: 0, columns: [0; ROWS], heads: [NIL; BINS] }
    }

    #[inline]
    pub fn head(&self, bin: usize) -> u32 {
        self.heads[bin % BINS]
    }

    /// Makes `first` the head of a bin, and returns the head before it.
    #[inline]
    pub fn push(&mut self, bin: usize, first: u32) -> u32 {
        self.columns[bin / COLUMNS % ROWS] |= 1 << (bin % COLUMNS);
        self.rows |= 1 << (bin / COLUMNS % ROWS);
        std::mem::replace(&mut self.heads[bin % BINS], first)
    }

    /// Replaces the head of a bin with the range after it, which may be `NIL`.
    #[inline(always)]
    pub fn pop(&mut self, bin: usize, next: u32) {
        self.heads[bin % BINS] = next;
        let columns = &mut self.columns[bin / COLUMNS % ROWS];
        *columns &= !(u32::from(next == NIL) << (bin % COLUMNS));
        self.rows &= !(u64::from(*columns == 0) << (bin / COLUMNS % ROWS));
    }

    /// The first bin in use after `bin`.
    #[inline(always)]
    pub fn above(&self, bin: usize) -> Option<usize> {
        let row = bin / COLUMNS % ROWS;
        let in_row = self.columns[row] & (!1 << (bin % COLUMNS));
        if in_row != 0 {
            return Some(row * COLUMNS + in_row.trailing_zeros() as usize);
        }
        let row = (self.rows & (!1 << row)).trailing_zeros() as usize;
        Some(row * COLUMNS + self.columns.get(row)?.trailing_zeros() as usize)
    }

    /// The bins in use, from the longest ranges down.
    pub fn descending(&self) -> impl Iterator<Item = usize> {
        bits_descending(self.rows).flat_map(|row| {
            bits_descending(self.columns[row].into()).map(move |column| row * COLUMNS + column)
        })
    }
}

fn bits_descending(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let highest = bits.checked_ilog2()?;
        bits ^= 1 << highest;
        Some(highest as usize)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::span::MAX_LEN;

    #[test]
    fn bins_rise_by_single_steps_and_stay_in_the_table() {
        for units in 1..100_000 {
            assert!(bin_of((units + 1) * UNIT) - bin_of(units * UNIT) <= 1);
        }
        assert!(bin_of(MAX_LEN) < LAST_BIN);
    }

    #[test]
    fn searches_cross_rows_and_skip_emptied_bins() {
        let mut bins = Bins::new();
        for bin in [3, 31, 32, 700] {
            bins.push(bin, 1);
        }
        bins.pop(32, NIL);
        assert_eq!(
            [0, 3, 31, 700].map(|bin| bins.above(bin)),
            [Some(3), Some(31), Some(700), None]
        );
        assert_eq!(bins.descending().collect::<Vec<_>>(), [700, 31, 3]);
    }
}
