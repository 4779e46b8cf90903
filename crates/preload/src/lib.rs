//! The library that `vmpool run` preloads. It stands between a program and the CUDA driver, and
//! serves the program's allocations from a pool. docs/run.md says what a program sees.
//!
//! A program reaches a driver function by linking it, by `dlsym` or by `cuGetProcAddress`. For the
//! functions in `hooks`, each way ends at a *hook* of the same name. A hook has the call that it
//! replaces as a closure, named `driver`, and runs that for whatever is not the pool's business.
//!
//! | modules | their job |
//! |---|---|
//! | `loader`, `entry`, `hook`, `hooks`, `dlsym` | getting between the program and the driver |
//! | `driver`, `books`, `pool`, `mempool`, `state` | what is known of contexts, streams and blocks |
//! | `gate`, `pools` | who may use or end a context and its pool |
//! | `settings`, `report` | what the user asked for, and is told |
//! | the rest | what each group of hooks does |
//!
//! Blocks are made, kept and freed by the C interface, which is linked in.

mod allocate;
mod books;
mod contexts;
mod dlsym;
mod driver;
mod entry;
mod free;
mod gate;
mod hook;
mod hooks;
mod loader;
mod mempool;
mod mempool_calls;
mod peers;
mod pool;
mod pools;
mod queries;
mod report;
#[allow(dead_code, reason = "the command uses the other half")]
mod settings;
mod shortage;
mod state;
mod streams;
