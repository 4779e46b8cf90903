//! Places a block that the card has too little for, with host memory for the rest.

use super::blocks::Attempt;
use super::deferred::Origin;
use super::lock::HeapGuard;
use super::state::Heap;
use crate::driver::Address;
use crate::error::Result;
use crate::placement::{Request, Stitch};
use crate::span::{Span, round_down, round_up};

impl HeapGuard<'_> {
    /// Stitches all that the card can give, and host memory after it.
    pub fn overflow_block(
        &mut self,
        request: Request,
        attempt: Attempt,
    ) -> Result<(Address, Origin)> {
        self.check_awake()?;
        if request.len <= self.settings.granule {
            return self.overflow_short(request);
        }
        let (stitch, on_host) = self.divide(request, attempt)?;
        let (address, block, window) = self.stitch(request, &stitch, on_host)?;
        // Another thread may have made room since the last try.
        if on_host == 0 {
            return Ok((address, Origin::Stitched(block)));
        }
        self.overflow.add_window(window, on_host);
        Ok((address, Origin::Overflowed(block)))
    }

    /// Short blocks share a granule of host memory, which goes with the last of them.
    fn overflow_short(&mut self, request: Request) -> Result<(Address, Origin)> {
        if let Some((window, address)) = self.overflow.cut(request) {
            return Ok((address, Origin::Overflowed(self.space.windows.enter(window, Vec::new()))));
        }
        let granule = self.settings.granule;
        self.budget.check_overflow(granule)?;
        let (address, block, window) = self.stitch(request, &Stitch::default(), granule)?;
        self.overflow.add_window(window, granule);
        self.overflow.offer(window, Span::between(address + request.len, address + granule));
        Ok((address, Origin::Overflowed(block)))
    }
}

impl Heap {
    /// What the card can give for `request`, free or new, and the whole granules that the host must.
    pub(super) fn divide(&self, request: Request, attempt: Attempt) -> Result<(Stitch, usize)> {
        let granule = self.settings.granule;
        let stitch = self.space.stitch(request, attempt.effort.depth(), |_| false);
        let room = self.budget.room().saturating_sub(attempt.overflow.unwrap_or(0));
        let missing = stitch.missing.min(round_down(room, granule));
        let on_host = round_up(stitch.missing - missing, granule);
        self.budget.check_overflow(on_host)?;
        Ok((Stitch { missing, ..stitch }, on_host))
    }
}
