//! All that is known about the pool's addresses: ranges, chunks, regions and windows.

mod chunks;
mod handover;
mod hints;
mod local;
mod regions;
mod state;
mod windows;

pub(crate) use self::hints::{HintKey, Place};
pub(crate) use self::local::{LocalHeap, Traffic};
pub(crate) use self::state::AddressSpace;
pub(crate) use self::windows::{Reuse, Spot, StitchedId, WindowId};
