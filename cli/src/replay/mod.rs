//! `vmpool replay`: one trace through one pool.

mod kernel;
mod report;
mod verdict;
mod verify;

use std::path::PathBuf;

use indicatif::ProgressBar;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::output;
use vmpool_cli::trace::Trace;

use self::kernel::EveryGranule;
use self::report::Report;
use self::verdict::{Figures, Verdict};
use self::verify::{BothEnds, Stamper, Verifier};
use crate::allocator::{Allocator, Backend, BackendArgs, Pooled, Settings};
use crate::card::Card;
use crate::picture::{Page, Recording};
use crate::player::Player;
use crate::progress;

#[derive(clap::Args)]
pub struct Args {
    /// A text trace, an RMM log, or a PyTorch snapshot or profiler trace, plain or gzipped
    trace: PathBuf,
    /// The device to take from a snapshot or a profiler trace
    /// [default: the one that ran out of memory, or the fullest]
    #[arg(long, value_name = "N")]
    trace_device: Option<u64>,
    #[command(flatten)]
    backend: BackendArgs,
    #[command(flatten)]
    settings: Settings,
    /// How many times to play the trace through the same pool
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    passes: u32,
    /// Stamp each block and check it at its free
    #[arg(long)]
    verify: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Write a page with memory over time and a map of the addresses, even if memory runs out
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let trace = Trace::open(&args.trace, args.trace_device)?;
    let page = args.html.as_deref().map(|path| Page::create(path, &[&args.trace])).transpose()?;
    let backend = Backend::choose(&args.backend, args.settings.limit, trace.torch.peak_reserved)?;
    backend.warn_if_too_many_granules(trace.peak_live);
    let progress = progress::bar();
    let mut report = play(args, &trace, &backend, &progress)?;
    if trace.torch.device.is_some() && report.failure.is_none() {
        progress.set_message("comparing");
        let peak = report.peak_held_bytes + report.peak_overflow_bytes;
        let figures = Figures::find(&trace, args.settings, peak, &progress)?;
        report.verdict = Some(Verdict::new(figures, &trace.torch));
    }

    // A run that fails for lack of memory is the one most worth looking at.
    if let (Some(page), None | Some(Error::OutOfMemory(_))) = (page, &report.failure) {
        progress.set_message("drawing");
        let pool = Pooled::new(&backend, args.settings, trace.streams)?;
        report.draw(page, &Recording::take(pool, &trace, &progress)?)?;
    }
    drop(progress);
    match report.failure {
        Some(error) => Err(error),
        None => output::print(&report, args.json),
    }
}

/// Plays the passes through a new pool. If one fails, the report has that failure.
fn play<'a>(
    args: &Args,
    trace: &'a Trace,
    backend: &'a Backend,
    progress: &ProgressBar,
) -> Result<Report<'a>> {
    let mut player =
        Player::new(Pooled::new(backend, args.settings, trace.streams)?, trace, progress);
    let stamper: Option<Box<dyn Stamper>> = match backend.gpu {
        _ if !args.verify => None,
        Some(card) => Some(Box::new(EveryGranule::new(card, player.allocator.pool.granule())?)),
        None => Some(Box::new(BothEnds::default())),
    };
    let mut verifier = stamper.map(|stamper| Verifier::new(trace, stamper));
    let free = || backend.gpu.map(Card::free).transpose();
    let (free_before, mut passes) = (free()?, Vec::new());
    let outcome = (1..=args.passes).try_for_each(|pass| {
        progress.set_message(format!("pass {pass} of {}", args.passes));
        passes.push(match &mut verifier {
            Some(verifier) => player.pass(verifier)?,
            None => player.pass(&mut ())?,
        });
        Ok(())
    });
    let usage = player.allocator.usage()?;
    Ok(Report {
        verdict: None,
        trace,
        backend,
        ops: trace.ops.len() as u64,
        streams: trace.streams,
        limit_bytes: args.settings.limit,
        overflow_limit_bytes: args.settings.overflow,
        verified: args.verify,
        peak_live_bytes: trace.peak_live,
        peak_held_bytes: usage.peak_held,
        peak_overflow_bytes: usage.peak_overflow,
        held_bytes: usage.held,
        card_bytes: free_before.zip(free()?).map(|(before, now)| before.saturating_sub(now)),
        torch: &trace.torch,
        notes: &trace.notes,
        passes,
        failure: outcome.err(),
    })
}
