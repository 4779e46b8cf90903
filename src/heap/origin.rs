//! Where a block's memory came from, which says how to free it.

use super::feature::{FeatureId, Key};
use crate::placement::{NodeId, StitchedId};
use crate::small::{Class, Slot};

/// It is flat, so that it fits a register.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// The block has no memory.
    Empty,
    Small(Slot, Class),
    /// A range on the list of the block's stream.
    Range(NodeId),
    /// Several ranges, seen through a window.
    Stitched(StitchedId),
    /// A range that is a chunk of its own.
    Dedicated(NodeId),
    /// A feature made the block, and frees it.
    Feature(FeatureId, Key),
}

impl Origin {
    pub fn is_small(self) -> bool {
        matches!(self, Self::Small(..))
    }

    /// The block's key, if that feature made it.
    pub fn key_in(self, feature: FeatureId) -> Option<Key> {
        match self {
            Self::Feature(maker, key) if maker == feature => Some(key),
            _ => None,
        }
    }
}
