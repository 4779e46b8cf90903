//! `vmpool replay`: one trace through one pool.

mod kernel;
mod report;
mod verify;

use std::path::PathBuf;

use indicatif::ProgressBar;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::output;
use vmpool_cli::trace::Trace;
use vmpool_settings::parse_size;

use self::kernel::EveryGranule;
use self::report::Report;
use self::verify::{BothEnds, Verifier};
use crate::allocator::{Allocator, Backend, BackendArgs, Pooled, Settings};
use crate::card::Card;
use crate::picture::{Page, Recording};
use crate::player::{Observer, Player};
use crate::progress;

#[derive(clap::Args)]
pub struct Args {
    /// A text trace, an RMM log, or a PyTorch snapshot or profiler trace, plain or gzipped
    trace: PathBuf,
    /// The device to take from a snapshot or a profiler trace [default: the fullest]
    #[arg(long, value_name = "N")]
    trace_device: Option<u64>,
    #[command(flatten)]
    backend: BackendArgs,
    /// The most that the pool may hold, in bytes or as 8GiB, 1.5G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    limit: Option<u64>,
    /// The most host memory that may make up for what the card or the limit lacks
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    overflow: Option<u64>,
    /// The largest chunk that the pool takes from the driver
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_chunk: Option<u64>,
    /// How many times to play the trace through the same pool
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    passes: u32,
    /// Stamp each block and check it at its free
    #[arg(long)]
    verify: bool,
    /// Keep large chunks, and compact when a request would otherwise fail
    #[arg(long)]
    compact: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Write a page with memory over time and a map of the addresses
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let trace = Trace::open(&args.trace, args.trace_device)?;
    let page = args.html.as_deref().map(|path| Page::create(path, &[&args.trace])).transpose()?;
    let (backend, device) = Backend::choose(&args.backend, args.limit)?;
    backend.warn_if_too_many_granules(trace.peak_live);
    let Args { limit, overflow, max_chunk, compact, .. } = *args;
    let settings = Settings { limit, overflow, max_chunk, compact };
    let pool = || Pooled::new(&backend, settings, trace.streams);

    let mut report = Report::new(&trace, backend.name(), device, settings, args.verify);
    let progress = progress::bar();
    let run =
        Run { player: Player::new(pool()?, &trace), card: backend.card(), passes: args.passes };
    let outcome = match (args.verify, backend.card()) {
        (false, _) => run.play((), &mut report, &progress),
        (true, None) => {
            run.play(Verifier::new(&trace, BothEnds::default()), &mut report, &progress)
        }
        (true, Some(card)) => {
            let stamper = EveryGranule::new(card, run.player.allocator.granule())?;
            run.play(Verifier::new(&trace, stamper), &mut report, &progress)
        }
    };

    // A run that fails for lack of memory is the one most worth looking at.
    if let (Some(page), Ok(()) | Err(Error::OutOfMemory(_))) = (page, &outcome) {
        progress.set_message("drawing");
        let recording = Recording::take(pool()?, &trace, &progress)?;
        report.draw(page, &recording, outcome.as_ref().err())?;
    }
    drop(progress);
    outcome?;
    if args.json { output::print_json(&report) } else { output::print(&report) }
}

struct Run<'a> {
    player: Player<'a, Pooled>,
    card: Option<Card>,
    passes: u32,
}

impl Run<'_> {
    fn play(
        mut self,
        mut observer: impl Observer<Pooled>,
        report: &mut Report,
        progress: &ProgressBar,
    ) -> Result<()> {
        let free = || self.card.map(Card::free).transpose();
        let free_before = free()?;
        let outcome = (1..=self.passes).try_for_each(|pass| {
            progress.set_message(format!("pass {pass} of {}", self.passes));
            report.passes.push(self.player.pass(&mut observer, progress)?);
            Ok(())
        });
        let usage = self.player.allocator.usage()?;
        (report.peak_held_bytes, report.held_bytes) = (usage.peak_held, usage.held);
        report.peak_overflow_bytes = usage.peak_overflow;
        report.card_bytes =
            free_before.zip(free()?).map(|(before, now)| before.saturating_sub(now));
        outcome
    }
}
