//! The methods of a [`Stream`] that order work. Those that allocate are in `buffer`.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::state::{SlowPaths, Stream};
use crate::error::{Error, ErrorKind, Result};

impl Stream {
    /// Blocks until all work queued here is done.
    pub fn synchronize(&self) -> Result<()> {
        self.state().born.check()?;
        let state = self.base().state();
        debug_assert!(!state.is_cpu(), "no caller gets the CPU's stream");
        state.timeline.synchronize(&state.raw)?;
        if state.shared.device.overflow() > 0 {
            state.shared.release_garbage();
        }
        Ok(())
    }

    /// Makes later work here wait for what `other` has queued so far. The host does not wait.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        self.state().born.check()?;
        other.state().born.check()?;
        let (ours, theirs) = (&self.state().raw, &other.state().raw);
        let captures = (ours.capture()?, theirs.capture()?);
        match captures {
            (Some(capture), theirs) if theirs != Some(capture) => {
                let message = "a capturing stream cannot wait for one outside its capture";
                return Err(Error::new(ErrorKind::Capturing, message));
            }
            // The legacy stream is in no capture itself, but an event there would ruin one.
            (_, Some(0)) => {
                let message =
                    "nothing can wait for the default stream while a blocking one captures";
                return Err(Error::new(ErrorKind::Capturing, message));
            }
            // The wait draws this stream into the capture, so it must be watched from now on.
            (None, Some(_)) => _ = self.as_raw(),
            _ => {}
        }
        // A graph keeps a wait that it captures. Any other orders only work that is never replayed.
        let holds_in_replays = captures.1.is_some() || !theirs.is_exposed();
        match self.state().scope().zip(other.state().scope()) {
            Some((graph, others)) if holds_in_replays && Arc::ptr_eq(&graph, &others) => {
                graph.follow(self, other, || ours.wait_on_gpu(theirs))
            }
            _ => ours.wait_on_gpu(theirs),
        }
    }

    /// The `CUstream`, for launching kernels. It is valid for as long as this stream or any of its
    /// buffers lives, and must not be destroyed. For another thread's default stream it is the
    /// legacy stream, which keeps that order.
    ///
    /// From now on a capture could begin here unannounced, so each allocation asks the driver
    /// whether one has. See [`PoolBuilder::skip_capture_checks`](crate::PoolBuilder::skip_capture_checks).
    pub fn as_raw(&self) -> *mut c_void {
        let state = self.base().state();
        state.raw.expose();
        state.set_slow_path(SlowPaths::EXPOSED, state.shared.checks_captures);
        state.raw.handle().as_raw()
    }

    /// Fails unless work on `user` may touch memory of this stream's pool now.
    pub(crate) fn admit(&self, user: &Self) -> Result<()> {
        let (shared, theirs) = (&self.state().shared, user.state().shared.device.backend());
        self.state().born.check()?;
        user.state().born.check()?;
        self.state().check_awake()?;
        let (ours, device) = (shared.device.backend(), theirs.ordinal());
        if ours.machine() != theirs.machine() {
            return Err(Error::invalid("this memory and this stream belong to different backends"));
        }
        if !shared.peers.can_reach(&shared.device, device) {
            let message =
                format!("device {device} cannot reach this memory: see `Pool::allow_peer`");
            return Err(Error::invalid(message));
        }
        Ok(())
    }
}

/// Equal streams queue their work on one stream of one pool.
impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.base().pointer() == other.base().pointer()
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.state().raw.handle().as_raw()).finish()
    }
}
