//! The importer's one connection to each exporter, which lasts while it has any block of that one.
//!
//! No failure closes it sooner, since the exporter would take that for the end of every import.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use rustix::event::PollFlags;

use super::descriptor::Descriptor;
use super::listener;
use super::message::{Answer, Request};
use super::socket::Socket;
use super::ticket::{Name, Ticket};
use crate::sync::Unpoisoned;
use crate::tuning::EXPORTER_TIMEOUT;
use crate::{exit, retry};

/// No block has this token.
const VOID: Name = [0; _];

struct Connection {
    socket: Socket,
    /// Held from a request until its answer.
    turn: Mutex<()>,
    /// Whether the last request has had no answer in time.
    is_late: AtomicBool,
    /// Imports that have ended, and that the socket has had no room for yet.
    untold: Mutex<Vec<u64>>,
}

/// One import. From its first answer until it is dropped, the exporter keeps the block.
pub(super) struct Lease {
    connection: Arc<Connection>,
    token: Name,
    number: u64,
}

impl Connection {
    fn to(exporter: Name) -> io::Result<Arc<Self>> {
        static KNOWN: Mutex<BTreeMap<Name, Weak<Connection>>> = Mutex::new(BTreeMap::new());
        let mut known = KNOWN.lock().unpoisoned();
        if let Some(connection) = known.get(&exporter).and_then(Weak::upgrade) {
            return Ok(connection);
        }
        let (socket, (turn, is_late, untold)) = (Socket::connect(exporter)?, Default::default());
        let connection = Arc::new(Self { socket, turn, is_late, untold });
        known.retain(|_, it| it.strong_count() > 0);
        known.insert(exporter, Arc::downgrade(&connection));
        Ok(connection)
    }

    fn ask(&self, import: u64, request: Request) -> io::Result<(Answer, Vec<Descriptor>)> {
        let _turn = self.turn.lock().unpoisoned();
        let deadline = Instant::now() + EXPORTER_TIMEOUT;
        let wait = |until| {
            let outcome = self.socket.wait(until, deadline);
            self.is_late.store(outcome.is_err(), Relaxed);
            outcome
        };
        while !self.try_send(import, request)? {
            wait(PollFlags::OUT)?;
        }
        loop {
            wait(PollFlags::IN)?;
            let (words, files) = self.socket.receive()?;
            let (number, answer) = Answer::read(&words).ok_or(io::ErrorKind::InvalidData)?;
            if number == import {
                return Ok((answer, files));
            }
        }
    }

    /// False if the socket is full.
    fn try_send(&self, import: u64, request: Request) -> io::Result<bool> {
        match self.socket.send(&request.write(import), &[]) {
            Err(why) if why.kind() == io::ErrorKind::WouldBlock => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Ends an import, and returns once the exporter has let its block go. It does not wait for an
    /// exporter that still owes an answer, so that a stopped one does not hold up every drop.
    fn end(self: &Arc<Self>, import: u64) {
        let mut untold = self.untold.lock().unpoisoned();
        untold.push(import);
        let (is_first, is_told) = (untold.len() == 1, self.tell(&mut untold));
        drop(untold);
        if !is_told && is_first {
            let this = Arc::clone(self);
            retry::in_background(move || this.tell(&mut this.untold.lock().unpoisoned()));
        }
        let is_silent = self.is_late.load(Relaxed) && !self.socket.is_readable();
        // The exporter may be this process, whose listener cannot answer at exit, or answer itself.
        if is_told && !is_silent && !exit::is_exiting() && !listener::IS_THIS_THREAD.get() {
            // Requests are carried out in order, so any answer will do.
            _ = self.ask(import, Request::Chunks { token: VOID, first: 0 });
        }
    }

    /// Sends what the socket has room for, and says whether that was all.
    fn tell(&self, untold: &mut Vec<u64>) -> bool {
        let is_gone = |why: io::Error| {
            matches!(why.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
        };
        let send = |import: &mut u64| self.try_send(*import, Request::Done).unwrap_or_else(is_gone);
        while untold.pop_if(send).is_some() {}
        untold.is_empty()
    }
}

impl Lease {
    pub fn new(ticket: &Ticket) -> io::Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let connection = Connection::to(ticket.exporter)?;
        Ok(Self { connection, token: ticket.token, number: COUNT.fetch_add(1, Relaxed) })
    }

    /// Asks for the block's chunks from the `first` on. After a failure, only drop the lease.
    pub fn ask(&self, first: usize) -> io::Result<(Answer, Vec<Descriptor>)> {
        self.connection.ask(self.number, Request::Chunks { token: self.token, first })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.connection.end(self.number);
    }
}
