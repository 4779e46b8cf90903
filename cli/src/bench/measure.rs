//! Everything that `vmpool bench` measures of one allocator on one trace.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use serde::Serialize;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::trace::Trace;

use super::scenarios::Case;
use crate::allocator::Allocator;
use crate::picture::Recording;
use crate::player::{Observer, Pass, Player};

/// The limits that are tried, over peak live.
const LIMITS: [f64; 15] =
    [1.002, 1.005, 1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3, 1.4, 1.5, 1.75, 2.0];
const WARM_PASSES: usize = 3;

#[derive(Serialize)]
pub struct Figures {
    pub peak_held_bytes: u64,
    pub held_over_live: f64,
    /// `None` if it was not searched for, or if no limit that was tried completes.
    pub smallest_limit_over_live: Option<f64>,
    pub first_pass: Pass,
    pub warm_pass: Pass,
    pub p50_seconds: f64,
    pub p99_seconds: f64,
}

/// Measures the allocators that `make` gives for a limit. There are no figures if the trace does
/// not fit on the card.
pub fn measure<A: Allocator>(
    make: impl Fn(Option<u64>) -> Result<A>,
    Case { trace, start }: &Case,
    quick: bool,
    progress: &ProgressBar,
) -> Result<(Option<Figures>, Recording)> {
    let warm_passes = if quick || start.is_some() { 1 } else { WARM_PASSES };
    let timed = if_it_fits(time(make(None)?, trace, warm_passes, progress))?;
    let recording = Recording::take(make(None)?, trace, progress)?;
    let Some(mut figures) = timed else { return Ok((None, recording)) };
    figures.peak_held_bytes = figures.peak_held_bytes.max(recording.peak_held());
    figures.held_over_live = trace.over_live(figures.peak_held_bytes);
    if !quick {
        let trace = start.as_ref().unwrap_or(trace);
        figures.smallest_limit_over_live = lowest_limit(|ratio| {
            let limit = (trace.peak_live as f64 * ratio) as u64;
            let pass = Player::new(make(Some(limit))?, trace, progress).pass(&mut ());
            Ok(if_it_fits(pass)?.is_some())
        })?;
    }
    Ok((Some(figures), recording))
}

fn if_it_fits<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::OutOfMemory(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn time(
    allocator: impl Allocator,
    trace: &Trace,
    warm_passes: usize,
    progress: &ProgressBar,
) -> Result<Figures> {
    let mut player = Player::new(allocator, trace, progress);
    let first_pass = player.pass(&mut ())?;
    player.pass(&mut ())?; // Caches are still settling in the second pass.
    let warm = (0..warm_passes).map(|_| player.pass(&mut ()));
    let mut warm = warm.collect::<Result<Vec<_>>>()?;
    warm.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));

    let mut watch = Stopwatch(Vec::with_capacity(trace.ops.len()));
    player.pass(&mut watch)?;
    let mut laps: Vec<_> = watch.0.windows(2).map(|pair| pair[1] - pair[0]).collect();
    laps.sort_unstable();
    let percentile = |p: usize| laps.get(laps.len() * p / 100).map_or(0.0, Duration::as_secs_f64);
    Ok(Figures {
        peak_held_bytes: player.allocator.usage()?.peak_held,
        held_over_live: 0.0,
        smallest_limit_over_live: None,
        first_pass,
        warm_pass: warm[warm.len() / 2],
        p50_seconds: percentile(50),
        p99_seconds: percentile(99),
    })
}

/// Bisects [`LIMITS`]. What it returns was seen to complete.
fn lowest_limit(mut completes: impl FnMut(f64) -> Result<bool>) -> Result<Option<f64>> {
    let (mut low, mut high) = (0, LIMITS.len());
    while low < high {
        let middle = low.midpoint(high);
        if completes(LIMITS[middle])? { high = middle } else { low = middle + 1 }
    }
    Ok(LIMITS.get(high).copied())
}

/// When each operation ended.
struct Stopwatch(Vec<Instant>);

impl<A: Allocator> Observer<A> for Stopwatch {
    fn done(&mut self, _: &mut A, _: usize) -> Result<()> {
        self.0.push(Instant::now());
        Ok(())
    }
}

#[test]
fn the_search_finds_each_limit() {
    for limit in LIMITS {
        assert_eq!(lowest_limit(|ratio| Ok(ratio >= limit)).unwrap(), Some(limit));
    }
    assert_eq!(lowest_limit(|_| Ok(false)).unwrap(), None);
}
