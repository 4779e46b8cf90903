//! The books of the host memory that stands in for the card's.
//!
//! It has no home, so it is on no free list and cannot be reused. Only the window or the vector that
//! it was made for shows it, and it goes back to the driver when that is unmapped.

use rustc_hash::FxHashMap;

use crate::placement::{Request, WindowId};
use crate::span::Span;

/// No real address is as high.
const NOWHERE: usize = 1 << 62;

#[derive(Default)]
pub(crate) struct OverflowBooks {
    /// The host bytes of each window that has a block in it.
    windows: FxHashMap<WindowId, usize>,
    /// The part of a granule that no block has had yet. Short blocks are cut from its front.
    rest: Option<(WindowId, Span)>,
    taken: usize,
    /// The bytes of all chunks that vectors have ever had.
    in_parts: usize,
}

impl OverflowBooks {
    /// The host bytes that blocks and vectors keep. Any others only wait to be released.
    pub fn taken(&self) -> usize {
        self.taken
    }

    pub fn add_window(&mut self, window: WindowId, len: usize) {
        self.windows.insert(window, len);
        self.taken += len;
    }

    /// The window's last block is being freed.
    pub fn remove_window(&mut self, window: WindowId) {
        self.taken -= self.windows.remove(&window).unwrap_or(0);
        self.rest.take_if(|(open, _)| *open == window);
    }

    /// Notes a chunk of a vector, and makes up a home that no other chunk has.
    pub fn add_part(&mut self, len: usize) -> Span {
        let home = Span { start: NOWHERE + self.in_parts, len };
        self.in_parts += len;
        self.taken += len;
        home
    }

    pub fn remove_part(&mut self, home: Span) {
        self.taken -= home.len;
    }

    /// Lets later blocks have `span`, unless more is on offer already.
    pub fn offer(&mut self, window: WindowId, span: Span) {
        if self.rest.is_none_or(|(_, rest)| rest.len < span.len) {
            self.rest = Some((window, span));
        }
    }

    /// An address for `request` in what is on offer, if it fits.
    pub fn cut(&mut self, request: Request) -> Option<(WindowId, usize)> {
        let (window, rest) = self.rest.as_mut()?;
        let block = rest.fit(request.len, request.align)?;
        *rest = Span::between(block.end(), rest.end());
        Some((*window, block.start))
    }
}
