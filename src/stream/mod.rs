//! Streams, and the fences that say when freed memory is safe for someone else.

mod contention;
mod event;
mod order;
mod raw;
mod record;
mod round_robin;
mod tag;
mod timeline;

pub(crate) use self::raw::{RawStream, StreamKey};
pub(crate) use self::record::{Record, Role, Streams};
pub(crate) use self::tag::TagState;
pub(crate) use self::timeline::{Mark, Timeline, Timeout};
