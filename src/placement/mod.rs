//! The heap's books and its policy: plain arithmetic, with no driver and no `unsafe`.
//!
//! Every chunk has a *home* address, where the books are kept, and it never moves. A block that
//! fits no free range is *stitched*: it takes scattered ranges at home, and is handed out in a
//! *window*, where their chunks are mapped a second time, side by side.

#![forbid(unsafe_code)]

mod bins;
mod books;
mod chunks;
mod cut;
mod handover;
mod history;
mod list;
mod loan;
mod modest;
mod policy;
mod precedents;
mod ranges;
mod regions;
mod search;
mod span;
mod tag;
mod windows;

pub(crate) use self::books::{Books, Ticket};
pub(crate) use self::list::{NodeId, Totals, Use};
pub(crate) use self::loan::{Loan, Traffic};
pub(crate) use self::policy::{Decision, Effort, Policy, Situation};
pub(crate) use self::precedents::{Case, Place};
pub(crate) use self::ranges::{Piece, RangeId};
pub(crate) use self::search::{Obstacle, Request, Site, Stitch};
pub(crate) use self::span::{MAX_LEN, Span, UNIT, WIDE_UNIT, round_down, round_up};
pub(crate) use self::tag::{Epoch, Owner, Tag};
pub(crate) use self::windows::{Discards, Reuse, StitchedId, WindowId};
