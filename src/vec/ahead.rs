//! Keeps memory mapped past a vector's end, so that growing into it takes no driver call.

use bytemuck::Pod;

use super::mapped::Ahead;
use super::{DeviceVec, Lead};
use crate::span::{MAX_LEN, round_up};
use crate::tuning::{APPENDS_AHEAD, STEADY_APPENDS};

impl<T: Pod> DeviceVec<T> {
    /// From now on, has a background thread keep memory mapped for `lead` elements more than the
    /// vector has or has reserved. Growing into that memory takes no driver call. A `lead` of 0
    /// turns mapping ahead off. Forks and clones do not inherit the lead.
    ///
    /// Without this call, a vector's next growth is mapped about 16 appends early, once it has had
    /// three appends and while each is at most a granule or 1/36 of its size. Appends count from
    /// the first time that the vector maps more, so one that stays within its first capacity gets
    /// nothing.
    ///
    /// The lead is a hint:
    ///
    /// - The memory counts against the limit, as [`cached`](crate::Stats::cached), and is no part
    ///   of the capacity. A shortage or a trim takes it back. Even `try_alloc` then waits for the
    ///   thread's driver calls that are under way.
    /// - The thread uses free memory, or room under the limit. It creates no memory while over 1/16
    ///   of the pool is free but out of its reach. In that case, or if the thread falls behind, the
    ///   vector maps its own memory as usual.
    /// - It does nothing in a reservation, or until the vector grows by mapping, as one with a
    ///   [maximum capacity](Self::with_max_capacity) always does.
    ///
    /// One thread, started at the first need, serves the whole process. It never touches a stream,
    /// so it cannot disturb a capture.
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
