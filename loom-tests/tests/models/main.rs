//! Runs the library's own `src/classes` under loom, which tries the ways that threads can
//! interleave and the stale values that their loads can return.
//!
//! `weaken.sh` checks that these models fail when that code is made wrong.

#[path = "../../../src/classes/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the models drive only what can race")]
mod classes;
mod lane;
mod memory;
mod races;
mod sync;
