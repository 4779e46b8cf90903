//! How new memory is cut into chunks.
//!
//! A driver call costs the same for any chunk, so new memory comes in large chunks that end with
//! their block. A large chunk is *split* into granules when a later block would end inside it.
//! Memory that is never cut another way, as weights are not, never pays for granules. A pool that
//! is [coarse](super::history::History::is_coarse) cuts out only the granule where the block ends.

use super::decide::Policy;
use super::search::{Obstacle, Request};
use crate::placement::ranges::Use;
use crate::placement::space::AddressSpace;
use crate::span::{Span, round_down, round_up};
use crate::tuning::{ALWAYS_LARGE, CHUNKS_IN_A_BLOCK, GROWTH_SLACK, USUAL_CHUNK};

impl Policy {
    /// How much to create for a block that lacks `lack`. Where blocks may share large chunks,
    /// growth runs ahead so that short ones share driver calls too.
    pub fn growth(&self, space: &AddressSpace, lack: usize, held: usize, room: usize) -> usize {
        let lead = (held / (2 * GROWTH_SLACK)).min(USUAL_CHUNK).min(self.max_chunk).min(room);
        let lead = if space.keeps_large_chunks_whole { 0 } else { lead };
        lack.max(round_down(lead, space.chunks.granule()))
    }

    /// The chunks for new memory at `span`, of which the first `used` bytes go to `request`.
    pub fn cut(
        &self,
        space: &AddressSpace,
        span: Span,
        used: usize,
        request: Request,
    ) -> Vec<Span> {
        let granule = space.chunks.granule();
        let usual = round_up((request.len / CHUNKS_IN_A_BLOCK).max(USUAL_CHUNK), granule);
        // A GPU that is behind hides the cost of granules, and would keep large chunks from reuse.
        let wants_granules =
            self.history.was_busy() && !self.history.is_coarse() && used < ALWAYS_LARGE;
        let (chunk_len, in_large) = match request.usage {
            Use::Vector => (self.max_chunk, span.len),
            _ if !space.keeps_large_chunks_whole => (usual, span.len),
            _ if wants_granules => (granule, 0),
            _ => (usual, round_down(used, granule)),
        };
        let large = Span { len: in_large, ..span }.tiles(chunk_len.min(self.max_chunk));
        large.chain(Span::between(span.start + in_large, span.end()).tiles(granule)).collect()
    }

    /// What a chunk is split into.
    pub fn parts(&self, space: &AddressSpace, Obstacle { chunk, edge }: Obstacle) -> Vec<Span> {
        let (chunk, granule) = (chunk.span, space.chunks.granule());
        if self.history.is_coarse() && edge > chunk.start {
            let cuts =
                [chunk.start, round_down(edge, granule), round_up(edge, granule), chunk.end()];
            let parts = cuts.windows(2).map(|it| Span::between(it[0], it[1]));
            return parts.filter(|part| part.len > 0).collect();
        }
        // A very large one goes by steps, so that each stays short.
        let usual = round_up(USUAL_CHUNK.min(self.max_chunk), granule);
        chunk.tiles(if chunk.len > usual { usual } else { granule }).collect()
    }
}
