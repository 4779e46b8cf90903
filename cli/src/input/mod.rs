//! What the readers of traces and plans share: from bytes to pickles or text, to columns, to numbers.

mod cap;
mod decode;
mod excerpt;
mod gzip;
pub mod header;
pub mod number;
mod peek;
mod pickle;

pub use cap::Capped;
pub use decode::{Structured, decode, decode_any};
pub use excerpt::{clip, quote};
pub use gzip::unpack;
pub use pickle::Pickle;
