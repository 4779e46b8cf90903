//! `vmpool plan`: offsets for the lifetimes in a CSV file.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde::{Serialize, Serializer};
use vmpool_cli::error::{Error, Result};
use vmpool_cli::lifetimes::Table;
use vmpool_cli::output;
use vmpool_cli::size::Bytes;

#[derive(clap::Args)]
pub struct Args {
    /// A CSV file with the columns id, lower, upper, size and, optionally, alignment.
    ///
    /// A buffer of `size` bytes is live from step `lower` up to, but not including, step `upper`.
    /// The file may hold 256 MiB and 1,000,000 buffers.
    file: PathBuf,
    /// Stop looking for a better plan after this long.
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    #[arg(allow_negative_numbers = true)]
    time_limit: Duration,
    /// Print one JSON object instead of a table.
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse::<f64>() {
        Ok(seconds) if seconds >= 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        _ => Err("expected seconds, such as 10 or 0.5"),
    }
}

pub fn run(args: Args) -> Result<()> {
    let start = Instant::now();
    let table = Table::open(&args.file)?;
    for note in &table.notes {
        output::note(format_args!("note: {note}"));
    }
    // The limit is the whole command's, and printing takes about as long as reading.
    let time_left = args.time_limit.saturating_sub(2 * start.elapsed());
    let plan = table.lifetimes.solve(time_left).map_err(|error| Error::Fault(error.to_string()))?;
    let report = Report {
        peak_bytes: plan.peak_bytes(),
        lower_bound_bytes: plan.lower_bound_bytes(),
        offsets: table.ids.iter().zip(plan.offsets()).collect(),
    };
    output::print(&report, args.json)
}

#[derive(Serialize)]
struct Report<'a> {
    peak_bytes: u64,
    lower_bound_bytes: u64,
    #[serde(serialize_with = "as_object")]
    offsets: Vec<(&'a String, &'a u64)>,
}

fn as_object<S: Serializer>(pairs: &[(&String, &u64)], to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(pairs.iter().copied())
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (peak, bound) = (self.peak_bytes, self.lower_bound_bytes);
        writeln!(f, "peak         {peak} bytes ({})", Bytes(peak))?;
        writeln!(f, "lower bound  {bound} bytes ({})", Bytes(bound))?;
        writeln!(f, "ratio        {:.4}", peak.max(1) as f64 / bound.max(1) as f64)?;
        let width = peak.to_string().len().max("offset".len());
        writeln!(f, "\n{:>width$}  id", "offset")?;
        self.offsets.iter().try_for_each(|(id, offset)| writeln!(f, "{offset:>width$}  {id}"))
    }
}
