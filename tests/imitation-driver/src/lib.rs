//! A stand-in for `libcuda.so.1`, so that the CUDA backend and the cudarc bridge run with no GPU.
//! `.ci/imitation-driver` runs the tests on it. A pass says nothing of how a GPU behaves.
//!
//! Memory, queues and events are those of vmpool's host backend, so work runs as late as it may.
//! This crate adds what that backend has no need of: contexts, the default streams, capture modes
//! and the C functions. `tests/suite/interop/driver_rules.rs` holds it and the real driver to the
//! same answers. It has no captures with branches, and no compiler for kernels. It has one device,
//! or as many as `IMITATION_DEVICES` says. `IMITATION_LACKS` lists what it is to refuse although
//! it advertises it: `rdma`, `export` or `context-events`. Each process has cards of its own, unless
//! `IMITATION_SHARED_CARD` names a folder through which several have the same device 0.
//!
//! Each exported function has the signature, and asks of its caller, what the driver API says.

#![allow(non_snake_case)]

#[path = "../../../src/driver/backend/mod.rs"]
#[allow(dead_code, unused_imports, unexpected_cfgs, reason = "only the host backend is used")]
mod backend;
#[path = "../../../src/bytes.rs"]
mod bytes;
#[path = "../../../src/error.rs"]
#[allow(dead_code, reason = "as above")]
mod error;
#[path = "../../../src/tuning.rs"]
#[allow(dead_code, reason = "as above")]
mod tuning;

mod allocation;
mod capture;
mod context;
mod device;
mod driver;
mod event;
mod green;
mod inspect;
mod kernel;
mod lookup;
mod memory;
mod mempool;
mod peers;
mod pointer;
mod shared_card;
mod sharing;
mod stream;
mod transfer;
mod unsupported;

use vmpool_lock::sync;
