//! Decides where each block goes. It is plain arithmetic, with no driver call and no `unsafe`.
//!
//! Every chunk on the card has *primary addresses*, which never change, and the free lists go by
//! those. It is mapped there unless a vector has had it from the start. A block that fits no free range is *stitched*: it
//! takes several free ranges, and their chunks are mapped a second time, side by side, at new
//! addresses. Those addresses are called a *window*.
//!
//! `ranges` has the free lists, `space` adds chunks and windows to them, and `policy` decides.

#![forbid(unsafe_code)]

mod policy;
mod ranges;
mod space;
mod stamp;

pub(crate) use self::policy::{
    Decision, Effort, Obstacle, Policy, Request, Site, Situation, Stitch,
};
pub(crate) use self::ranges::{NodeId, Piece, RangeId, Totals, Use};
pub(crate) use self::space::{
    AddressSpace, HintKey, LocalHeap, Place, Reuse, StitchedId, Traffic, WindowId,
};
pub(crate) use self::stamp::{Epoch, Owner, Stamp};
