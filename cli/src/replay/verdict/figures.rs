//! How vmpool and expandable segments compare with the allocator that a file was recorded with.

use indicatif::ProgressBar;
use serde::Serialize;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::trace::{Recorder, Refusal, Trace};

use super::fit::{Fit, Trial};
use crate::allocator::{Allocator, Bound, Expandable, Settings};
use crate::player::Player;

#[derive(Serialize)]
pub struct Figures {
    pub refusal: Option<Refusal>,
    pub vmpool: Outcome,
    /// `None` if the file was recorded with them, or supports no comparison.
    pub expandable_estimate: Option<Outcome>,
}

/// How one allocator does.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Outcome {
    /// `None` if it runs out of memory under `--limit`.
    pub peak_bytes: Option<u64>,
    /// The part that is certain. A loss is negative.
    pub saving_bytes: Option<i128>,
    /// Of the refused request, if there is one.
    #[serde(flatten)]
    pub fit: Fit,
}

impl Figures {
    /// A pool with these `settings` has replayed `trace` in `peak` bytes.
    pub fn find(
        trace: &Trace,
        settings: Settings,
        peak: u64,
        progress: &ProgressBar,
    ) -> Result<Self> {
        let torch = &trace.torch;
        let refusal = torch.refusal.filter(|_| torch.is_comparable());
        let trial = refusal.map(|refusal| Trial { trace, refusal, progress });
        let outcome = |peak_bytes: Option<u64>, fit: Option<Fit>| Outcome {
            peak_bytes,
            saving_bytes: peak_bytes.and_then(|peak| torch.saving(peak)),
            fit: fit.unwrap_or_default(),
        };
        let fit = trial.as_ref().map(|trial| trial.of_vmpool(settings)).transpose()?;
        let (vmpool, mut expandable_estimate) = (outcome(Some(peak), fit), None);
        if torch.is_comparable() && torch.recorder != Some(Recorder::ExpandableSegments) {
            let fit = trial.as_ref().map(Trial::of_expandable).transpose()?;
            let peak = expandable_peak(trace, settings.limit, progress)?;
            expandable_estimate = Some(outcome(peak, fit));
        }
        Ok(Self { refusal: torch.refusal, vmpool, expandable_estimate })
    }
}

/// The model gives memory back wherever PyTorch did, since that may have been `empty_cache`.
fn expandable_peak(
    trace: &Trace,
    limit: Option<u64>,
    progress: &ProgressBar,
) -> Result<Option<u64>> {
    let model = Expandable::new(Bound::Fraction(limit.unwrap_or(u64::MAX)));
    let mut player = Player::new(model, trace, progress);
    match player.play_start(trace.ops.len(), &trace.torch.releases) {
        Err(Error::OutOfMemory(_)) => Ok(None),
        outcome => outcome.and(player.allocator.usage()).map(|usage| Some(usage.peak_held)),
    }
}
