//! Free lists: which ranges of primary addresses are in use, and who owns the free ones.

mod bins;
mod list;
pub(super) mod medium;
mod owners;

pub(crate) use self::list::{LEFT, NodeId, RIGHT, RangeList, Totals, Use};
pub(crate) use self::owners::{Piece, RangeId, Ranges};
