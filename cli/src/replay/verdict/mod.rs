//! What a file of PyTorch's is replayed for: would the program have fitted with vmpool, and would
//! expandable segments have done as well?

mod figures;
mod fit;
mod words;

use serde::Serialize;
use vmpool_cli::trace::Torch;

pub use self::figures::Figures;

#[derive(Serialize)]
pub struct Verdict {
    /// The text and the page show these sentences, and nothing else of the verdict.
    pub summary: Vec<String>,
    #[serde(flatten)]
    figures: Figures,
}

impl Verdict {
    pub fn new(figures: Figures, torch: &Torch) -> Self {
        Self { summary: words::summary(&figures, torch), figures }
    }
}
