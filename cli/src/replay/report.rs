//! What a replay found, as JSON, as text and as a page.

use std::fmt;

use serde::Serialize;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::size::Bytes;
use vmpool_cli::trace::Trace;

use crate::allocator::{BackendName, Settings};
use crate::grid::{Grid, count, duration};
use crate::picture::{Page, Recording};
use crate::player::Pass;
use crate::saving::{Baseline, difference};

#[derive(Serialize)]
pub struct Report {
    trace: String,
    backend: BackendName,
    device: String,
    ops: u64,
    streams: usize,
    limit_bytes: Option<u64>,
    overflow_limit_bytes: Option<u64>,
    verified: bool,
    peak_live_bytes: u64,
    pub peak_held_bytes: u64,
    pub peak_overflow_bytes: u64,
    /// Held after the last pass.
    pub held_bytes: u64,
    /// The fall in `cuMemGetInfo` at that same moment.
    pub card_bytes: Option<u64>,
    #[serde(flatten)]
    baseline: Baseline,
    pub passes: Vec<Pass>,
    #[serde(skip)]
    notes: Vec<String>,
}

impl Report {
    pub fn new(
        trace: &Trace,
        backend: BackendName,
        device: String,
        settings: Settings,
        verified: bool,
    ) -> Self {
        Self {
            trace: trace.name.clone(),
            backend,
            device,
            ops: trace.ops.len() as u64,
            streams: trace.streams,
            limit_bytes: settings.limit,
            overflow_limit_bytes: settings.overflow,
            verified,
            peak_live_bytes: trace.peak_live,
            peak_held_bytes: 0,
            peak_overflow_bytes: 0,
            held_bytes: 0,
            card_bytes: None,
            baseline: Baseline::of(trace),
            passes: Vec::new(),
            notes: trace.notes.clone(),
        }
    }

    fn held_over_live(&self) -> f64 {
        self.peak_held_bytes as f64 / self.peak_live_bytes.max(1) as f64
    }

    fn pass_grid(&self) -> Grid {
        let mut grid = Grid::new(&["pass", "time", "an operation", "driver calls"]);
        for (pass, number) in self.passes.iter().zip(1..) {
            let each = duration(pass.seconds / self.ops as f64);
            grid.row([count(number), duration(pass.seconds), each, count(pass.driver_calls)]);
        }
        grid
    }

    pub fn draw(
        &self,
        mut page: Page,
        recording: &Recording,
        failure: Option<&Error>,
    ) -> Result<()> {
        let title = format!("{}{}", self.trace, self.baseline.source());
        page.title(&title, &format!("Replayed on {}: {}", self.backend, self.device));
        let mut tiles = vec![
            ("peak live", Bytes(self.peak_live_bytes).to_string()),
            ("peak held", Bytes(self.peak_held_bytes).to_string()),
        ];
        match failure {
            Some(error) => page.warning(&error.to_string()),
            None => tiles.push(("held over live", format!("{:.3}", self.held_over_live()))),
        }
        if let Some(reserved) = self.baseline.torch_peak_reserved_bytes {
            tiles.push(("PyTorch reserved", Bytes(reserved).to_string()));
            let saving = difference(self.peak_held_bytes, reserved);
            tiles.extend(failure.is_none().then_some(("vmpool holds", saving)));
        }
        tiles.extend(self.limit_bytes.map(|limit| ("limit", Bytes(limit).to_string())));
        let overflow = ("peak overflow", Bytes(self.peak_overflow_bytes).to_string());
        tiles.extend(self.overflow_limit_bytes.is_some().then_some(overflow));
        tiles.push(("operations", count(self.ops)));
        page.tiles(&tiles);
        self.notes.iter().for_each(|note| page.text(&format!("Note: {note}.")));
        page.timeline(&[("vmpool", recording)]);
        page.address_map(recording);
        if !self.passes.is_empty() {
            page.heading("Passes");
            page.grid(&self.pass_grid());
        }
        page.finish()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ops, streams) = (count(self.ops), self.streams);
        let plural = if streams == 1 { "" } else { "s" };
        let (trace, source) = (&self.trace, self.baseline.source());
        writeln!(f, "trace      {trace}: {ops} operations on {streams} stream{plural}{source}")?;
        writeln!(f, "backend    {}: {}", self.backend, self.device)?;
        if let Some(limit) = self.limit_bytes {
            writeln!(f, "limit      {}", Bytes(limit))?;
        }
        writeln!(f, "peak live  {}", Bytes(self.peak_live_bytes))?;
        let peak_held = Bytes(self.peak_held_bytes);
        writeln!(f, "peak held  {peak_held}, {:.3} times live", self.held_over_live())?;
        if let Some(bound) = self.overflow_limit_bytes.map(Bytes) {
            let peak = Bytes(self.peak_overflow_bytes);
            writeln!(f, "overflow   {peak} of host memory at its peak, of {bound} allowed")?;
        }
        if let Some(reserved) = self.baseline.torch_peak_reserved_bytes {
            let ratio = reserved as f64 / self.peak_live_bytes.max(1) as f64;
            writeln!(f, "PyTorch    {} reserved, {ratio:.3} times live", Bytes(reserved))?;
            writeln!(f, "vmpool     holds {}", difference(self.peak_held_bytes, reserved))?;
        }
        if let Some(fall) = self.card_bytes.map(Bytes) {
            let held = Bytes(self.held_bytes);
            writeln!(f, "at the end {held} held; the card's free memory fell by {fall}")?;
        }
        if self.verified {
            writeln!(f, "verified   no block overlapped or changed; times include the checks")?;
        }
        write!(f, "\n{}", self.pass_grid())
    }
}
