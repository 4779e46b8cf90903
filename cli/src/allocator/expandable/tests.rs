//! The model against what the real allocator did on a GPU, as `benches/peers` measured it.

use std::path::Path;

use indicatif::ProgressBar;
use proptest::prelude::*;
use serde_json::Value;
use vmpool_cli::trace::Trace;

use super::{Allocator, Bound, Expandable};
use crate::player::Player;

/// The real figure for each recorded trace in one of the tables, or `None` where it ran out.
fn measured(table: &str) -> Vec<(Trace, Option<f64>)> {
    let benches = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches");
    let figures = std::fs::read(benches.join("peers/figures.json")).unwrap();
    let figures: Value = serde_json::from_slice(&figures).unwrap();
    let rows = figures["tables"][table].as_object().unwrap();
    assert_eq!(rows.len(), 7);
    let trace = |name| Trace::open(&benches.join(format!("traces/{name}.trace.gz")), None).unwrap();
    rows.iter().map(|(name, row)| (trace(name), row["PyTorch expandable"].as_f64())).collect()
}

/// Peak held over peak live, under a limit that is given over peak live too.
fn modelled(trace: &Trace, limit: Option<f64>, passes: usize) -> Option<f64> {
    let limit = limit.map_or(u64::MAX, |ratio| (ratio * trace.peak_live as f64) as u64);
    let progress = ProgressBar::hidden();
    let mut player = Player::new(Expandable::new(Bound::Fraction(limit)), trace, &progress);
    (0..passes).try_for_each(|_| player.pass(&mut ()).map(drop)).ok()?;
    Some(trace.over_live(player.allocator.usage.peak_held))
}

#[test]
fn it_holds_what_the_real_allocator_held() {
    for (table, limit, passes) in [("held", None, 7), ("full_held", Some(1.05), 3)] {
        for (trace, real) in measured(table) {
            let model = modelled(&trace, limit, passes);
            let bytes = |ratio: f64| (ratio * trace.peak_live as f64).round();
            assert_eq!(model.map(bytes), real.map(bytes), "{table}: {}", trace.name);
        }
    }
}

#[test]
fn it_needs_the_limit_that_the_real_allocator_needed() {
    let tried = [1.002, 1.005, 1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2];
    for (trace, real) in measured("limits") {
        let below = tried.into_iter().rfind(|&limit| Some(limit) < real);
        assert!(modelled(&trace, real, 1).is_some(), "{}", trace.name);
        assert!(below.is_none() || modelled(&trace, below, 1).is_none(), "{}", trace.name);
    }
}

proptest! {
    #[test]
    fn a_trim_leaves_just_the_pages_that_blocks_touch(
        steps in prop::collection::vec((0..16usize, 0..1u64 << 27, 0..28u32, 0..2u16), 1..80),
    ) {
        let (mut model, mut live) = (Expandable::new(Bound::Card(u64::MAX)), [const { None }; 16]);
        for (slot, bytes, shift, stream) in steps {
            let bytes = bytes >> (shift / 2);
            match live[slot].take() {
                Some(block) => model.free(block),
                None => live[slot] = Some(model.alloc(bytes, stream)?),
            }
            if shift % 3 == 0 {
                model.trim()?;
                let blocks = live.iter().flatten().filter(|block| block.bytes > 0);
                let pages: std::collections::HashSet<_> = blocks
                    .flat_map(|it| {
                        let (page, end) = (it.key.1, it.start + it.bytes);
                        (it.start / page..end.div_ceil(page)).map(|index| (it.key, index))
                    })
                    .collect();
                prop_assert_eq!(model.usage.held, pages.iter().map(|it| it.0.1).sum::<u64>());
            }
        }
    }
}
