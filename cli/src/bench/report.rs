//! What a benchmark run found, as JSON, as text and as a page.

use std::fmt;

use serde::Serialize;
use vmpool_cli::error::Result;
use vmpool_cli::size::Bytes;
use vmpool_cli::trace::{Torch, Trace};

use super::measure::Figures;
use crate::allocator::Backend;
use crate::grid::{Grid, count, duration};
use crate::picture::{Page, Recording};

const COLUMNS: [&str; 9] =
    ["", "held/live", "limit/live", "first pass", "calls", "warm pass", "calls", "p50", "p99"];
const TORCH: &str = "PyTorch, as recorded";
const KEY: &str = "held/live is peak held over peak live. limit/live is the smallest limit found \
                   to complete.\ncalls are driver calls. p50 and p99 are for one warm operation, \
                   with one reading of the clock.";

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub backend: Backend,
    pub workloads: Vec<Workload>,
}

#[derive(Serialize)]
pub struct Workload {
    name: String,
    ops: u64,
    peak_live_bytes: u64,
    #[serde(flatten)]
    torch: Torch,
    allocators: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub allocator: String,
    pub completed: bool,
    #[serde(flatten)]
    pub figures: Option<Figures>,
    #[serde(skip)]
    pub recording: Recording,
}

impl Row {
    fn cells(&self, indent: &str) -> Vec<String> {
        let name = format!("{indent}{}", self.allocator);
        let Some(figures) = &self.figures else { return vec![name, "out of memory".to_owned()] };
        vec![
            name,
            format!("{:.3}", figures.held_over_live),
            figures.smallest_limit_over_live.map_or("-".to_owned(), |ratio| format!("{ratio:.3}")),
            duration(figures.first_pass.seconds),
            count(figures.first_pass.driver_calls),
            duration(figures.warm_pass.seconds),
            count(figures.warm_pass.driver_calls),
            duration(figures.p50_seconds),
            duration(figures.p99_seconds),
        ]
    }
}

impl Workload {
    pub fn new(trace: &Trace, allocators: Vec<Row>) -> Self {
        let (name, ops) = (trace.name.clone(), trace.ops.len() as u64);
        Self { name, ops, peak_live_bytes: trace.peak_live, torch: trace.torch.clone(), allocators }
    }

    fn summary(&self) -> String {
        let (ops, live) = (count(self.ops), Bytes(self.peak_live_bytes));
        format!("{ops} operations, {live} live at the peak{}", self.torch.source())
    }

    fn torch_over_live(&self) -> Option<f64> {
        self.torch.over_live(self.peak_live_bytes)
    }

    /// A row for each allocator, and one for PyTorch if the file explains its reserve.
    fn rows(&self, indent: &str) -> impl Iterator<Item = Vec<String>> {
        let torch = |ratio| vec![format!("{indent}{TORCH}"), format!("{ratio:.3}")];
        let own = self.allocators.iter().map(move |row| row.cells(indent));
        own.chain(self.torch_over_live().map(torch))
    }
}

impl Report {
    fn place(&self) -> String {
        let alone = match self.backend.gpu {
            Some(_) => "",
            None => ". vmpool runs alone, since the driver's allocators need a GPU",
        };
        format!("{}{alone}.", self.backend)
    }

    pub fn draw(&self, mut page: Page) -> Result<()> {
        page.title("Allocators compared", &format!("Run on {}", self.place()));
        page.heading("Peak held over peak live");
        page.bars(self.workloads.iter().map(|workload| {
            let bars = workload.allocators.iter().map(|row| {
                (&*row.allocator, row.figures.as_ref().map(|figures| figures.held_over_live))
            });
            let torch = workload.torch_over_live().map(|ratio| (TORCH, Some(ratio)));
            (&*workload.name, bars.chain(torch).collect())
        }));
        page.text(KEY);
        for workload in &self.workloads {
            page.section(&workload.name, &workload.summary());
            let rows = &workload.allocators;
            let mut grid = Grid::new(&COLUMNS);
            workload.rows("").for_each(|row| grid.row(row));
            page.grid(&grid);
            let lines: Vec<_> = rows.iter().map(|row| (&*row.allocator, &row.recording)).collect();
            page.timeline(&lines);
            rows.iter().for_each(|row| page.address_map(&row.recording));
        }
        page.finish()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // One grid for all workloads keeps their columns in line.
        let mut grid = Grid::new(&COLUMNS);
        let rows = self.workloads.iter().flat_map(|workload| workload.rows("  "));
        rows.for_each(|row| grid.row(row));
        let grid = grid.to_string();
        let mut lines = grid.lines();

        writeln!(f, "backend {}\n", self.place())?;
        lines.by_ref().take(1).try_for_each(|header| writeln!(f, "{header}"))?;
        for workload in &self.workloads {
            writeln!(f, "{} ({})", workload.name, workload.summary())?;
            let mut own = lines.by_ref().take(workload.rows("").count());
            own.try_for_each(|line| writeln!(f, "{line}"))?;
        }
        writeln!(f, "\n{KEY}")
    }
}
