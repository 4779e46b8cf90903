//! Orders a cudarc call after the earlier work on the memory, and later work after the call.
//!
//! cudarc only lends its stream, so the pool can record the use only of one that it has adopted. Any
//! other is a *stranger*, for which the host waits.

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{CudaStream, DriverError, LaunchArgs, SyncOnDrop};

use super::launch::queue_of;
use super::queue::{Queue, cudarc_stream};
use crate::buffer::View;
use crate::error::{Error, ErrorKind, Result};

enum Borrower {
    Known,
    Stranger,
}

/// For a copy or a library call. After a failure the address is null, so the memory is untouched.
pub(super) fn to_call<'a>(view: View<'_>, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
    match lend(view, Some(Queue::of(stream))) {
        Ok(Borrower::Known) => (view.address as u64, SyncOnDrop::Sync(None)),
        Ok(Borrower::Stranger) => (view.address as u64, SyncOnDrop::sync_stream(stream)),
        Err(error) => {
            report(view, Some(stream), error);
            (0, SyncOnDrop::Sync(None))
        }
    }
}

/// For the host's side of a copy, which is then waited for. After a failure the slice is empty.
pub(super) fn to_copy<S: Default>(slice: Result<S>, stream: &CudaStream) -> (S, SyncOnDrop<'_>) {
    (
        slice.inspect_err(|_| fail_next_call(stream)).unwrap_or_default(),
        SyncOnDrop::sync_stream(stream),
    )
}

/// For a kernel. Says whether it may have the address.
pub(super) fn to_launch(view: View<'_>, launch: &LaunchArgs<'_>) -> bool {
    let queue = queue_of(launch);
    let outcome = lend(view, queue).and_then(|borrower| match borrower {
        Borrower::Known => Ok(()),
        // Nothing of ours runs after the launch, so the memory's next user waits for the context.
        Borrower::Stranger if queue.is_none_or(|it| it.shares_context_with(view.stream)) => {
            view.record_use(&view.stream.stand_in()?)
        }
        Borrower::Stranger => Err(Error::invalid(
            "a kernel in another context needs a view from `on`, with a stream of that context",
        )),
    });
    outcome.map_err(|error| report(view, cudarc_stream(view.stream).map(|it| &**it), error)).is_ok()
}

fn lend(view: View<'_>, queue: Option<Queue>) -> Result<Borrower> {
    if let Some(queue) = queue {
        if queue.is(view.stream) {
            return view.lend(view.stream).map(|()| Borrower::Known);
        }
        if queue.shares_context_with(view.stream)
            && let Some(sibling) = view.stream.sibling(queue.stream)?
        {
            return view.lend(&sibling).map(|()| Borrower::Known);
        }
    }
    view.admit(view.stream)?;
    if view.owner.state().raw.device.backend().context().is_none() {
        return Err(Error::invalid("cudarc cannot reach the memory of a host card"));
    }
    view.stream.synchronize()?;
    view.uses.wait_on_host()?;
    Ok(Borrower::Stranger)
}

/// Fails cudarc's next call in the context, and leaves the reason for `Pool::take_error`.
#[cold]
fn report(view: View<'_>, stream: Option<&CudaStream>, error: Error) {
    stream.into_iter().for_each(fail_next_call);
    // In a forked child the lock on the pool's error may never come free.
    if error.kind() != ErrorKind::Forked {
        view.owner.state().shared.device.report(error);
    }
}

fn fail_next_call(stream: &CudaStream) {
    stream.context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)));
}
