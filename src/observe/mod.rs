//! Ways to see what a pool is doing: statistics, its layout, traces and the debug mode.

mod explain;
mod invariants;
mod layout;
mod observers;
mod recorder;
mod stats;

pub(crate) use self::explain::explain;
pub(crate) use self::invariants::check;
pub(crate) use self::layout::layout;
pub use self::layout::{Extent, ExtentKind};
pub use self::observers::LiveBlock;
pub(crate) use self::observers::Observers;
pub(crate) use self::recorder::StreamName;
pub use self::stats::Stats;
