//! The pool through its public API, on whichever backend `VMPOOL_BACKEND` names.

#[path = "../common/mod.rs"]
mod common;

mod buffers;
mod capture_edges;
mod capture_threads;
mod copy_kernel;
mod driver_calls;
mod driver_rules;
mod errors;
mod faults;
mod fragmentation;
mod graphs;
mod many_streams;
mod model;
mod observers;
mod overflow;
mod peers;
mod per_thread;
mod placement;
mod processes;
mod promise;
mod queued_work;
mod relocation;
mod sharing;
mod sharing_processes;
mod stress;
mod threads;
mod trims;
mod vector_ahead;
mod vector_forks;
mod vector_reuse;
mod vectors;
