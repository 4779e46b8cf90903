//! One order to another pool and its reply, on a connection of their own.

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::net::{Shutdown, shutdown};

use super::descriptor::{check_process, wait_for_any};
use super::message::write_order;
use super::sign::Sign;
use super::socket::Socket;

/// Dropping it withdraws the order, as far as that has not been carried out.
pub(crate) struct Errand(Socket);

impl Errand {
    /// Connects, which even a stopped process allows at once.
    pub fn to(sign: &Sign) -> io::Result<Self> {
        check_process().map_err(io::Error::other)?;
        Socket::connect(sign.door).map(Self)
    }

    /// The ID that the other process has here, if it has one.
    pub fn process(&self) -> Option<u32> {
        self.0.peer_id()
    }

    pub fn send(&self, sign: &Sign, order: &[u64]) -> io::Result<()> {
        self.0.send(&write_order(sign.key(), order), &[])
    }

    /// Waits for the reply, which has at most `max_words`.
    pub fn reply(&self, max_words: usize, deadline: Instant) -> io::Result<Vec<u64>> {
        self.0.wait(PollFlags::IN, deadline)?;
        self.0.receive_up_to(max_words).map(|(words, _)| words)
    }

    /// Whether the other side has replied or hung up.
    pub fn is_over(&self) -> bool {
        self.0.is_readable()
    }

    /// Waits until any of them is over, or until the deadline.
    pub fn wait_for_any<'a>(all: impl IntoIterator<Item = &'a Self>, deadline: Instant) {
        // After a failure the caller only looks again sooner.
        _ = wait_for_any(all.into_iter().map(|it| it.0.as_fd()), PollFlags::IN, Some(deadline));
    }

    /// Withdraws the order. The errand is over once the other side has noticed.
    pub fn withdraw(&self) {
        // It fails only if the errand is over already.
        _ = shutdown(&self.0, Shutdown::Write);
    }
}
