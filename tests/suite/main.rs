//! The pool through its public API, on whichever backend `VMPOOL_BACKEND` names.

#[path = "../common/mod.rs"]
mod common;

mod fragmentation;
