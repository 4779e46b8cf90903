//! Finds room for a block in stretches of home addresses that are already mapped side by side.

use super::{Piece, Span, round_up};

/// The first place in `row` where `len` bytes at `align` are all in `free`, which is in address
/// order. Gives its offset in the row, and its pieces.
pub fn find_in_row<Id: Copy>(
    row: &[Span],
    free: &[Piece<Id>],
    len: usize,
    align: usize,
) -> Option<(usize, Vec<Piece<Id>>)> {
    // The candidate so far, as offsets in the row.
    let (mut found, mut pieces) = (Span { start: 0, len: 0 }, Vec::new());
    let mut passed = 0;
    for &stretch in row {
        let first = free.partition_point(|it| it.span.end() <= stretch.start);
        for &Piece { range, span } in
            free[first..].iter().take_while(|it| it.span.start < stretch.end())
        {
            let mut span = span.intersect(stretch);
            let offset = passed + (span.start - stretch.start);
            if offset != found.end() || found.len == 0 {
                let skip = round_up(offset, align) - offset;
                span = Span::between(span.start + skip, span.end());
                found = Span { start: offset + skip, len: 0 };
                pieces.clear();
            }
            span.len = span.len.min(len - found.len);
            found.len += span.len;
            pieces.push(Piece { range, span });
            if found.len == len {
                return are_apart(&pieces).then_some((found.start, pieces));
            }
        }
        passed += stretch.len;
    }
    None
}

/// A row can show one chunk at both of its ends, and a block must not get the same bytes twice.
fn are_apart<Id>(pieces: &[Piece<Id>]) -> bool {
    let mut spans: Vec<_> = pieces.iter().map(|piece| piece.span).collect();
    spans.sort_unstable_by_key(|span| span.start);
    spans.is_sorted_by(|left, right| left.end() <= right.start)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The row shows 40..48, then 0..16, then 24..32. Each stretch is `(start, end)`.
    fn find(
        free: &[(usize, usize)],
        len: usize,
        align: usize,
    ) -> Option<(usize, Vec<(usize, usize)>)> {
        let span = |&(start, end): &_| Span::between(start, end);
        let row = [(40, 48), (0, 16), (24, 32)].each_ref().map(span);
        let free: Vec<_> = free.iter().map(|it| Piece { range: (), span: span(it) }).collect();
        let (offset, pieces) = find_in_row(&row, &free, len, align)?;
        Some((offset, pieces.iter().map(|it| (it.span.start, it.span.end())).collect()))
    }

    #[test]
    fn a_block_runs_from_the_end_of_one_stretch_into_the_next() {
        assert_eq!(find(&[(0, 20), (45, 60)], 10, 1), Some((5, vec![(45, 48), (0, 7)])));
        assert_eq!(find(&[(0, 20), (45, 60)], 10, 2), Some((6, vec![(46, 48), (0, 8)])));
        assert_eq!(find(&[(0, 20), (45, 60)], 10, 8), Some((8, vec![(0, 10)])));
    }

    #[test]
    fn no_byte_is_used_twice() {
        let row = [Span::between(0, 8), Span::between(16, 24), Span::between(0, 8)];
        let free = [Piece { range: (), span: Span::between(0, 24) }];
        assert_eq!(find_in_row(&row, &free, 17, 1), None);
    }

    #[test]
    fn a_taken_byte_breaks_the_run() {
        assert_eq!(find(&[(0, 16), (40, 47)], 17, 1), None);
        assert_eq!(find(&[(1, 30), (40, 48)], 21, 1), Some((9, vec![(1, 16), (24, 30)])));
        assert_eq!(find(&[(1, 30), (40, 48)], 22, 1), None);
    }
}
