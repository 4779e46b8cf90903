//! Every `rust` block of `README.md` and `docs/*.md`, exactly as a reader would paste it.
//!
//! All are compiled, and those with a `main` are also run. They open device 0, so they need a GPU
//! or `.ci/imitation-driver`. That is why they are not doctests, which cannot be compiled always
//! and run only on request. `build.rs` makes a module of each, named after its page and line.

#![allow(dead_code, reason = "an example may be a function that nothing calls")]

mod links;

include!(concat!(env!("OUT_DIR"), "/examples.rs"));
