//! Other processes' pools, as the command sees them.

use std::io;
use std::time::{Duration, Instant};

use super::message::{MAX_WORDS, Order, PoolStatus, read_reply};
use crate::error::{Error, ErrorKind, Result};
use crate::ipc::{Errand, Sign};
use crate::tuning::{REMOTE_TRIM_TIMEOUT, STATUS_TIMEOUT};

/// A pool of this user that has [remote control](crate::PoolBuilder::remote_control).
///
/// Its orders return at once, so that several pools can be waited for together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemotePool(Sign);

/// An order that has been given. Dropping it withdraws the order.
#[must_use]
pub struct PendingOrder {
    errand: io::Result<Errand>,
    given: Instant,
    timeout: Duration,
}

impl RemotePool {
    /// All in this network namespace, by process. No process is asked anything.
    pub fn all() -> Result<Vec<Self>> {
        let failed = |why| Error::new(ErrorKind::Io, format!("cannot read /proc/net/unix: {why}"));
        Ok(Sign::all().map_err(failed)?.into_iter().map(Self).collect())
    }

    /// The ID of its process, as that knows it.
    pub fn process(&self) -> u32 {
        self.0.process
    }

    /// Its card's UUID, as `nvidia-smi -L` writes that.
    pub fn card(&self) -> String {
        let hex = format!("{:032x}", self.0.card);
        ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    }

    /// Whether it [shares](crate::PoolBuilder::share) its cache.
    pub fn shares(&self) -> bool {
        self.0.shares
    }

    /// Asks only for its figures.
    pub fn status(&self) -> PendingOrder {
        self.give(Order::Status, STATUS_TIMEOUT)
    }

    /// Makes it give its cache back. It waits a few seconds for work that is queued on that.
    pub fn trim(&self) -> PendingOrder {
        self.give(Order::Trim, REMOTE_TRIM_TIMEOUT)
    }

    /// As [`Pool::set_limit`](crate::Pool::set_limit), with such a [`trim`](Self::trim).
    pub fn set_limit(&self, bytes: usize) -> PendingOrder {
        self.give(Order::Limit(bytes), REMOTE_TRIM_TIMEOUT)
    }

    fn give(&self, order: Order, timeout: Duration) -> PendingOrder {
        let errand = Errand::to(&self.0).and_then(|errand| {
            // The ID by which it was picked may be another process's here.
            if order != Order::Status && errand.process() != Some(self.process()) {
                return Err(io::Error::other("it is in another container, so run this there"));
            }
            errand.send(&self.0, &order.write()).map(|()| errand)
        });
        PendingOrder { errand, given: Instant::now(), timeout }
    }
}

impl PendingOrder {
    /// Waits a bounded time. It fails with [`Gone`](ErrorKind::Gone) if the pool has ended, and with
    /// [`Io`](ErrorKind::Io) if it is silent or has refused.
    pub fn wait(self) -> Result<PoolStatus> {
        let Self { errand, given, timeout } = self;
        let words = errand.and_then(|errand| errand.reply(MAX_WORDS, given + timeout));
        let reply = words.and_then(|it| read_reply(&it).ok_or(io::ErrorKind::InvalidData.into()));
        reply.map_err(|why| explain(why, timeout))?.map_err(|why| Error::new(ErrorKind::Io, why))
    }
}

fn explain(why: io::Error, timeout: Duration) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, TimedOut, WouldBlock};
    match why.kind() {
        ConnectionRefused | ConnectionReset | BrokenPipe => {
            Error::new(ErrorKind::Gone, "the pool has ended")
        }
        TimedOut | WouldBlock => {
            let message = format!("no answer within {timeout:?}: the process is stopped or busy");
            Error::new(ErrorKind::Io, message)
        }
        _ => Error::new(ErrorKind::Io, format!("cannot talk to the process: {why}")),
    }
}
