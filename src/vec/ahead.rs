//! Keeps memory mapped past a vector's end, so that growing into it takes no driver call.

use bytemuck::Pod;

use super::mapped::Ahead;
use super::{DeviceVec, Lead};
use crate::span::{MAX_LEN, round_up};
use crate::tuning::{APPENDS_AHEAD, STEADY_APPENDS};

impl<T: Pod> DeviceVec<T> {
    /// From now on, has a background thread keep memory mapped for `lead` elements more than the
    /// vector has or has reserved. Growing into that takes no driver call.
    ///
    /// A vector that is never told has its next growth mapped ahead once it grows steadily in small
    /// steps. A `lead` of 0 turns that off too.
    ///
    /// It is a hint. That memory counts against the limit but is no part of the capacity, and the
    /// pool takes it back when it needs it. It does nothing in a reservation, or until the vector
    /// grows by mapping, as one with a [maximum capacity](Self::with_max_capacity) always does.
    ///
    /// ```
    /// # use vmpool::{DeviceVec, Pool, testing::HostCard};
    /// # let pool = Pool::builder().host(HostCard::new(1 << 30)).build()?;
    /// let mut cache = DeviceVec::<[f32; 1024]>::with_max_capacity(pool.stream(), 100_000)?;
    /// cache.map_ahead(64);
    /// for _ in 0..1000 {
    ///     cache.push([0.0; 1024])?;
    /// }
    /// # Ok::<(), vmpool::Error>(())
    /// ```
    pub fn map_ahead(&mut self, lead: usize) {
        (self.lead, self.ahead) = (Lead::Told(lead), None);
        self.look_ahead(0, true);
    }

    /// Call when the vector has grown by mapping.
    pub(super) fn note_extension(&mut self) {
        if let Lead::Sized = self.lead {
            self.lead = Lead::Watching { appends: 0 };
        }
        self.ahead.iter_mut().for_each(Ahead::renew);
    }

    /// Whether it has been told its lead, and so should add none of its own.
    pub(super) fn is_led(&self) -> bool {
        self.ahead.is_some() && matches!(self.lead, Lead::Told(_))
    }

    /// Call once there is room for `additional` more elements, reserved with or without `exact`.
    #[inline]
    pub(super) fn look_ahead(&mut self, additional: usize, exact: bool) {
        let bytes = |len: usize| len.saturating_mul(size_of::<T>());
        let (end, has) = (bytes(self.len + additional), self.block.bytes);
        match self.lead {
            Lead::Sized | Lead::Told(0) => {}
            Lead::Told(lead) => self.ask(end.saturating_add(bytes(lead)), self.granule()),
            Lead::Watching { appends: appends @ ..STEADY_APPENDS } => {
                self.lead = Lead::Watching { appends: appends + u8::from(additional > 0) };
            }
            Lead::Watching { .. } => {
                let next = if exact { has + 1 } else { self.ample(has + 1) };
                let (step, growth) = (bytes(additional), round_up(next, self.granule()) - has);
                // A larger step would have it hold much more than it may ever use.
                if step <= growth && has - end < growth.min(APPENDS_AHEAD * step) {
                    self.ask(next, usize::MAX);
                }
            }
        }
    }

    /// Asks for `bytes` in all, mapped at most a `piece` at a time.
    fn ask(&mut self, bytes: usize, piece: usize) {
        let most = self.max_capacity.map_or(MAX_LEN, |max| max * size_of::<T>());
        if bytes.min(most) > self.block.bytes {
            let len = round_up(bytes.min(most), self.granule());
            self.ahead = self.ahead.take().or_else(|| Ahead::new(&self.block, piece));
            self.ahead.iter_mut().for_each(|ahead| ahead.ask(len));
        }
    }
}
