//! The library that `vmpool run` preloads. It stands between a program and the CUDA driver, and
//! serves the program's allocations from a pool. docs/run.md says what a program sees.
//!
//! A program reaches a driver function by linking it, by `dlsym` or by `cuGetProcAddress`. For the
//! functions that are replaced, each way ends at a *hook* of the same name. A hook has the call that
//! it replaces as a closure, named `driver`, and runs that for whatever is not the pool's business.
//!
//! | module | its job |
//! |---|---|
//! | `report` | what the user is told |
//! | `driver` | the driver's own functions and handles |
//! | `entry` | whether a hook may run, or must only pass its call on |
//! | `state` | the pools, and what is known of contexts, streams and blocks |
//! | `hooks` | what each replaced function does |
//! | `intercept` | the exported symbols, which lead the program to the hooks |
//!
//! Each uses only those above it. Blocks are made, kept and freed by the C interface, which is
//! linked in.

mod driver;
mod entry;
mod hooks;
mod intercept;
mod report;
mod state;
