//! The pool through its public API, on whichever backend `VMPOOL_BACKEND` names.
//!
//! Each folder has one feature. The three files beside this one run all features together.

#[path = "../common/mod.rs"]
mod common;

mod faults;
mod model;
mod stress;

mod blocks {
    mod buffers;
    mod copy_kernel;
    mod host_memory;
    mod views;
}

mod control {
    mod orders;
    mod sharing;
}

mod diagnostics {
    mod observers;
    mod report;
}

mod graphs {
    mod memory;
    mod ordering;
    mod threads;
}

mod interop {
    mod cudarc;
    mod driver_rules;
    mod processes;
}

mod lifetimes {
    mod arenas;
    mod plans;
    mod reservations;
}

mod placement {
    mod driver_calls;
    mod fragmentation;
    mod patterns;
    mod promise;
    mod trims;
}

mod sharing {
    mod endings;
    mod neighbours;
    mod one_process;
    mod two_processes;
}

mod shortage {
    mod errors;
    mod libraries;
    mod overflow;
    mod relocation;
    mod spilling;
    mod tags;
}

mod streams {
    mod peers;
    mod per_thread;
    mod queued_work;
    mod reuse;
    mod threads;
}

mod vectors {
    mod addresses;
    mod ahead;
    mod basics;
    mod forks;
    mod reuse;
}
