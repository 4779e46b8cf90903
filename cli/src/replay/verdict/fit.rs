//! Whether a request that PyTorch refused would have fitted with another allocator.

use indicatif::ProgressBar;
use serde::Serialize;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::trace::{Gap, Refusal, Trace};

use crate::allocator::{Allocator, Backend, Bound, Expandable, LARGE_PAGE, Pooled, Settings};
use crate::player::Player;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Fit {
    /// `None` if the file cannot tell.
    pub fits: Option<bool>,
    /// Negative if memory is short. `None` if the allocator does not get as far as the request.
    pub spare_bytes: Option<i128>,
}

/// The memory that the program could have had when it was refused.
#[derive(Clone, Copy)]
pub struct Room {
    pub bytes: u64,
    /// If not, there was at least that much.
    pub is_exact: bool,
}

impl Room {
    pub fn at(refusal: &Refusal) -> Self {
        // With more free than PyTorch would ask the card for, a limit of unknown size refused it.
        let most_asked = refusal.requested_bytes.saturating_add(LARGE_PAGE);
        let free = refusal.card_free_bytes.filter(|&free| free <= most_asked);
        let bytes = refusal.reserved_bytes.saturating_add(free.unwrap_or(0));
        Self { bytes, is_exact: free.is_some() }
    }
}

/// A replay up to a refusal, on a card like the one that it happened on.
pub struct Trial<'a> {
    pub trace: &'a Trace,
    pub refusal: Refusal,
    pub progress: &'a ProgressBar,
}

impl Trial<'_> {
    /// The pool promises a request whenever its granules fit beside those that a trim leaves.
    pub fn of_vmpool(&self, settings: Settings) -> Result<Fit> {
        let settings = Settings { limit: None, overflow: None, ..settings };
        let pool = Pooled::new(&Backend::host(self.card()), settings, self.trace.streams)?;
        let granule = pool.pool.granule() as u64;
        self.run(pool, &[], |_, bytes| bytes.checked_next_multiple_of(granule).unwrap_or(bytes))
    }

    pub fn of_expandable(&self) -> Result<Fit> {
        let model = Expandable::new(Bound::Card(self.card()));
        let releases = &self.trace.torch.releases;
        self.run(model, releases, |model, bytes| model.growth(bytes, self.refusal.stream))
    }

    /// Others on the card may have left more room earlier, as PyTorch's peak then shows.
    fn card(&self) -> u64 {
        Room::at(&self.refusal).bytes.max(self.trace.torch.peak_reserved.unwrap_or(0))
    }

    /// `growth` gives what a request of some size adds to an allocator that has just been trimmed.
    fn run<A: Allocator>(
        &self,
        allocator: A,
        trims: &[usize],
        growth: impl FnOnce(&mut A, u64) -> u64,
    ) -> Result<Fit> {
        let Self { trace, refusal, progress } = self;
        let (torch, room) = (&trace.torch, Room::at(refusal));
        let mut player = Player::new(allocator, trace, progress);
        let spare_bytes = match player.play_start(refusal.after_ops, trims) {
            Err(Error::OutOfMemory(_)) => None,
            outcome => {
                outcome?;
                let allocator = &mut player.allocator;
                allocator.synchronize()?;
                allocator.trim()?;
                let held = allocator.usage()?.held;
                let needs = [held, torch.unseen, growth(allocator, refusal.requested_bytes)];
                Some(i128::from(room.bytes) - needs.map(i128::from).iter().sum::<i128>())
            }
        };
        // Each of these makes the figure err towards a failure, so only a success is certain.
        let is_exact = room.is_exact && !torch.has(&[Gap::PrivatePools, Gap::LostEvents]);
        let fits = spare_bytes.is_some_and(|spare| spare >= 0);
        Ok(Fit { fits: (fits || is_exact).then_some(fits), spare_bytes })
    }
}
