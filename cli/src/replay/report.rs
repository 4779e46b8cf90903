//! What a replay found, as JSON, as text and as a page.

use std::fmt;

use serde::{Serialize, Serializer};
use vmpool_cli::error::{Error, Result};
use vmpool_cli::size::Bytes;
use vmpool_cli::trace::{Torch, Trace};

use super::verdict::Verdict;
use crate::allocator::Backend;
use crate::grid::{Grid, count, duration};
use crate::picture::{Page, Recording};
use crate::player::Pass;

#[derive(Serialize)]
pub struct Report<'a> {
    /// Only a file of PyTorch's has one.
    pub verdict: Option<Verdict>,
    #[serde(serialize_with = "by_name")]
    pub trace: &'a Trace,
    #[serde(flatten)]
    pub backend: &'a Backend,
    pub ops: u64,
    pub streams: usize,
    pub limit_bytes: Option<u64>,
    pub overflow_limit_bytes: Option<u64>,
    pub verified: bool,
    pub peak_live_bytes: u64,
    pub peak_held_bytes: u64,
    pub peak_overflow_bytes: u64,
    /// Held after the last pass.
    pub held_bytes: u64,
    /// The fall in `cuMemGetInfo` at that same moment.
    pub card_bytes: Option<u64>,
    #[serde(flatten)]
    pub torch: &'a Torch,
    pub notes: &'a [String],
    pub passes: Vec<Pass>,
    #[serde(skip)]
    pub failure: Option<Error>,
}

fn by_name<S: Serializer>(trace: &Trace, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&trace.name)
}

impl Report<'_> {
    fn held_over_live(&self) -> f64 {
        self.trace.over_live(self.peak_held_bytes)
    }

    fn summary(&self) -> &[String] {
        self.verdict.as_ref().map_or(&[], |verdict| &verdict.summary)
    }

    fn pass_grid(&self) -> Grid {
        let mut grid = Grid::new(&["pass", "time", "an operation", "driver calls"]);
        for (pass, number) in self.passes.iter().zip(1..) {
            let each = duration(pass.seconds / self.ops as f64);
            grid.row([count(number), duration(pass.seconds), each, count(pass.driver_calls)]);
        }
        grid
    }

    pub fn draw(&self, mut page: Page, recording: &Recording) -> Result<()> {
        let title = format!("{}{}", self.trace.name, self.torch.source());
        page.title(&title, &format!("Replayed on {}", self.backend));
        page.lead(self.summary());
        let mut tiles = vec![
            ("peak live", Bytes(self.peak_live_bytes).to_string()),
            ("peak held", Bytes(self.peak_held_bytes).to_string()),
        ];
        match &self.failure {
            Some(error) => page.warning(&error.to_string()),
            None => tiles.push(("held over live", format!("{:.3}", self.held_over_live()))),
        }
        if let Some(reserved) = self.torch.peak_reserved {
            tiles.push(("PyTorch reserved", Bytes(reserved).to_string()));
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

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.summary().is_empty() {
            writeln!(f, "{}\n", self.summary().join("\n"))?;
        }
        let (ops, streams) = (count(self.ops), self.streams);
        let plural = if streams == 1 { "" } else { "s" };
        let (trace, source) = (&self.trace.name, self.torch.source());
        writeln!(f, "trace      {trace}: {ops} operations on {streams} stream{plural}{source}")?;
        writeln!(f, "backend    {}", self.backend)?;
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
        if let Some(reserved) = self.torch.peak_reserved {
            let ratio = self.torch.over_live(self.peak_live_bytes);
            let ratio = ratio.map(|it| format!(", {it:.3} times live")).unwrap_or_default();
            writeln!(f, "PyTorch    {} reserved{ratio}", Bytes(reserved))?;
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
