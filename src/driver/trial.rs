//! Finds out whether a backend's chunks can be used.
//!
//! A driver may advertise a flag, take it as a chunk is created, and refuse it only at the last step.
//! Under WSL2 it does so for RDMA.

use super::backend::{Backend, Code, Outcome, Purpose};
use super::buffer_ids::taking;

/// Whether a granule can be created, mapped and given access. A full card is no sign that it cannot.
pub(crate) fn chunks_work(backend: &dyn Backend) -> bool {
    matches!(try_a_granule(backend), Ok(()) | Err(Code::OUT_OF_MEMORY))
}

fn try_a_granule(backend: &dyn Backend) -> Outcome {
    let len = backend.granule();
    let chunk = backend.create(len, Purpose::General)?;
    // SAFETY: the chunk and the addresses are this function's alone, and each is given back once.
    unsafe {
        let outcome = backend.reserve(len, len).and_then(|at| {
            let mapped = taking(1, |it| it.map(at, len, chunk))(backend);
            let opened = mapped.and_then(|()| {
                taking(1, |it| it.set_access(at, len, &[]))(backend).and(backend.unmap(at, len))
            });
            opened.and(backend.unreserve(at, len))
        });
        outcome.and(backend.release(chunk))
    }
}
