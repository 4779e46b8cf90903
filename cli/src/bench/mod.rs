//! `vmpool bench`: scenarios and traces through vmpool and the driver's allocators.

mod measure;
mod report;
mod scenarios;

use std::path::PathBuf;

use clap::ValueEnum;
use indicatif::ProgressBar;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::output;
use vmpool_cli::trace::Trace;
use vmpool_settings::parse_size;

use self::measure::measure;
use self::report::{Report, Row, Workload};
use self::scenarios::{Case, Scenario};
use crate::allocator::{Backend, BackendArgs, MemAlloc, MemAllocAsync, Pooled, Settings};
use crate::picture::Page;
use crate::progress;

const DEFAULT_SIZE: u64 = 8 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// Traces to run after the scenarios
    traces: Vec<PathBuf>,
    /// The device to take from a snapshot or a profiler trace
    /// [default: the one that ran out of memory, or the fullest]
    #[arg(long, value_name = "N")]
    trace_device: Option<u64>,
    #[command(flatten)]
    backend: BackendArgs,
    /// The scenarios to run [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    scenarios: Vec<Scenario>,
    /// Run only the traces
    #[arg(long, conflicts_with = "scenarios", requires = "traces")]
    no_scenarios: bool,
    /// The allocators to run [default: all on a GPU, else vmpool]
    #[arg(long, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    allocators: Vec<Contender>,
    /// A scenario's peak live bytes [default: 8GiB, or half of a smaller card]
    #[arg(long, value_name = "SIZE", value_parser = scenario_size)]
    size: Option<u64>,
    /// One warm pass, 2,000 blocks of churn, and no search for the smallest limit
    #[arg(long)]
    quick: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Write a page with the comparison, memory over time and maps of the addresses
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Contender {
    Vmpool,
    #[value(name = "cuMemAlloc")]
    MemAlloc,
    #[value(name = "cuMemAllocAsync")]
    MemAllocAsync,
}

fn scenario_size(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    (256 << 20..=1 << 40)
        .contains(&size)
        .then_some(size)
        .ok_or("must be from 256MiB to 1TiB".into())
}

/// Everything of a kind if `chosen` is empty.
fn or_all<T: ValueEnum>(chosen: &[T]) -> &[T] {
    if chosen.is_empty() { T::value_variants() } else { chosen }
}

pub fn run(args: &Args) -> Result<()> {
    let files = args.traces.iter().map(|path| Trace::open(path, args.trace_device));
    let files = files.collect::<Result<Vec<_>>>()?;
    let page = args.html.as_deref().map(|path| Page::create(path, &args.traces)).transpose()?;
    let reserved = files.iter().filter_map(|trace| trace.torch.peak_reserved).max();
    let backend = Backend::choose(&args.backend, None, reserved)?;
    let contenders = match backend.gpu {
        None if args.allocators.is_empty() => &[Contender::Vmpool],
        _ => or_all(&args.allocators),
    };
    let scenarios = if args.no_scenarios { &[] } else { or_all(&args.scenarios) };
    let size = args.size.unwrap_or((backend.free()? / 2).clamp(256 << 20, DEFAULT_SIZE));
    backend.warn_if_too_many_granules(files.iter().map(|it| it.peak_live).fold(size, u64::max));
    let cases = scenarios.iter().flat_map(|each| each.cases(size, args.quick));

    let progress = progress::bar();
    let mut workloads = Vec::new();
    for case in cases.chain(files.into_iter().map(Case::from)) {
        let row = |&contender| compete(contender, &backend, &case, args.quick, &progress);
        let rows = contenders.iter().map(row).collect::<Result<_>>()?;
        workloads.push(Workload::new(&case.trace, rows));
    }
    drop(progress);

    let report = Report { backend, workloads };
    if let Some(page) = page {
        report.draw(page)?;
    }
    output::print(&report, args.json)
}

fn compete(
    contender: Contender,
    backend: &Backend,
    case: &Case,
    quick: bool,
    progress: &ProgressBar,
) -> Result<Row> {
    let trace = &case.trace;
    let value = contender.to_possible_value().expect("no contender is hidden");
    let allocator = value.get_name().to_owned();
    progress.set_message(format!("{} through {allocator}", trace.name));
    let (figures, recording) = match (contender, backend.gpu) {
        (Contender::Vmpool, _) => {
            let settings = |limit| Settings { limit, ..Settings::default() };
            let pool = |limit| Pooled::new(backend, settings(limit), trace.streams);
            measure(pool, case, quick, progress)
        }
        (Contender::MemAlloc, Some(card)) => {
            measure(|limit| MemAlloc::new(card, limit), case, quick, progress)
        }
        (Contender::MemAllocAsync, Some(card)) => {
            measure(|limit| MemAllocAsync::new(card, limit, trace.streams), case, quick, progress)
        }
        (_, None) => Err(Error::BadInput(format!("{allocator} needs a GPU"))),
    }?;
    Ok(Row { allocator, completed: figures.is_some(), figures, recording })
}
