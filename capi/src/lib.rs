//! The C interface of vmpool. `include/vmpool.h` is generated from this crate, so its types
//! carry their C names.
//!
//! C frees by pointer alone and names a stream by its handle, so this crate keeps track of what a
//! Rust value would carry with it. The Python package and `vmpool run` link it in and call its Rust
//! methods, which are no stable interface. Each module uses only those above it.
//!
//! | module | its job |
//! |---|---|
//! | `status`, `versioned`, `options` | errors, structures that grow, and settings, as C has them |
//! | `tag` | the tag of each thread |
//! | `usage` | a pool's live bytes and their peak |
//! | `put_off` | holds back a Python program's needless trims |
//! | `pool` | a pool that opens its device at first need |
//! | `streams` | the caller's streams by handle, and how long each may be touched |
//! | `blocks` | the live blocks by address |
//! | `calls` | the functions of the header |
//! | `internal` | the functions that only the PyTorch shim calls |
//! | `launcher` | what the Python package's pools offer to the preloaded library |

#![allow(non_camel_case_types)]

/// cbindgen:ignore
mod blocks;
mod calls;
/// cbindgen:ignore
mod internal;
/// cbindgen:ignore
mod launcher;
mod options;
mod pool;
/// cbindgen:ignore
mod put_off;
mod status;
mod streams;
/// cbindgen:ignore
mod tag;
#[cfg(test)]
mod tests;
mod usage;
/// cbindgen:ignore
mod versioned;

pub use blocks::user_data;
pub use calls::*;
pub use internal::*;
pub use launcher::{Exporter, Guest};
pub use options::*;
pub use put_off::vmpool_complete_trims;
pub use status::*;
pub use tag::{Name, current_tag, set_tag};
