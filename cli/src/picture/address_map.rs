//! The map of a pool's addresses, wrapped into rows like text.

use vmpool::{Extent, ExtentKind};
use vmpool_cli::size::Bytes;

use super::page::{MARGIN, Page, WIDTH};
use super::recording::Recording;

const MAX_ROWS: u64 = 16;
const ROW_HEIGHT: f64 = 20.0;
const ROW_GAP: f64 = 4.0;
/// Narrower spans are drawn together, so that a million blocks make no larger a page.
const SPANS_A_ROW: u64 = 600;

/// Each class of the style sheet that a span can have, and what the legend calls it.
const CLASSES: [(&str, &str); 3] =
    [("block", "large blocks"), ("slab", "slabs of small blocks"), ("free", "free")];

/// A range of addresses, as it is drawn.
struct Span {
    address: u64,
    bytes: u64,
    class: &'static str,
}

impl Page {
    /// Draws nothing for an allocator that has no layout.
    pub fn address_map(&mut self, recording: &Recording) {
        let spans = close_gaps(&recording.layout);
        let Some(extent) = spans.last().map(|last| last.address + last.bytes) else { return };
        let row_bytes = extent.div_ceil(MAX_ROWS).next_power_of_two().max(2 << 20);
        let rows = extent.div_ceil(row_bytes);

        let mut legend = Vec::from(CLASSES.map(|(class, meaning)| {
            let bytes = spans.iter().filter(|span| span.class == class).map(|span| span.bytes);
            (class.to_owned(), format!("{meaning}: {}", Bytes(bytes.sum())))
        }));
        legend.push(("unmapped".to_owned(), "no memory behind it".to_owned()));
        let when = if recording.ran_out { "when memory ran out" } else { "at the peak" };
        self.begin_figure(&format!("vmpool's addresses {when}"), &legend, rows as f64 * ROW_HEIGHT);

        for row in 0..rows {
            let offset = Bytes(row * row_bytes).short();
            self.label(MARGIN - 8.0, row as f64 * ROW_HEIGHT + 12.0, "end", offset);
        }
        self.range(0, extent, row_bytes, "unmapped");
        for span in merge_slivers(spans, row_bytes / SPANS_A_ROW) {
            self.range(span.address, span.bytes, row_bytes, span.class);
        }
        self.end_figure();
    }

    fn range(&mut self, start: u64, bytes: u64, row_bytes: u64, class: &str) {
        let scale = (WIDTH - MARGIN) / row_bytes as f64;
        let mut path = String::new();
        for row in start / row_bytes..(start + bytes).div_ceil(row_bytes) {
            let left = start.saturating_sub(row * row_bytes);
            let right = (start + bytes - row * row_bytes).min(row_bytes);
            let (x, width) = (MARGIN + left as f64 * scale, (right - left) as f64 * scale);
            // A hairline sets a wide span apart from its neighbour.
            let width = if width > 3.0 { width - 0.8 } else { width };
            let (y, height) = (row as f64 * ROW_HEIGHT, ROW_HEIGHT - ROW_GAP);
            path += &format!("M{x:.1} {y}h{width:.2}v{height}h-{width:.2}z");
        }
        let size = Bytes(bytes);
        self.markup(format_args!(
            "<path class=\"{class}\" d=\"{path}\"><title>{size}</title></path>"
        ));
    }
}

/// Renumbers addresses from 0. A pool's reservations may lie terabytes apart, so a gap that is
/// wider than everything mapped is cut down to a sixteenth of that.
fn close_gaps(layout: &[Extent]) -> Vec<Span> {
    let mapped: u64 = layout.iter().map(|extent| extent.len as u64).sum();
    let (mut old_end, mut new_end) = (layout.first().map_or(0, |extent| extent.address), 0);
    let place = |extent: &Extent| {
        let (gap, bytes) = (extent.address.saturating_sub(old_end), extent.len as u64);
        let address = new_end + if gap > mapped { mapped / 16 } else { gap };
        (old_end, new_end) = (extent.address + bytes, address + bytes);
        let class = match extent.kind {
            ExtentKind::Free => "free",
            ExtentKind::Slab => "slab",
            _ => "block",
        };
        Span { address, bytes, class }
    };
    layout.iter().map(place).collect()
}

/// Joins neighbours narrower than `least`. The class of the larger one stands for both.
fn merge_slivers(mut spans: Vec<Span>, least: u64) -> Vec<Span> {
    spans.dedup_by(|next, kept| {
        let joined = next.address + next.bytes - kept.address;
        let join = joined < least;
        if join {
            let class = if next.bytes > kept.bytes { next.class } else { kept.class };
            *kept = Span { address: kept.address, bytes: joined, class };
        }
        join
    });
    spans
}
