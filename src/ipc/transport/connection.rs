//! The importer's one connection to each exporter, which lasts while it has any block of that one.
//!
//! No failure closes it sooner, since the exporter would take that for the end of every import.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::descriptor::Descriptor;
use super::message::{Answer, Request};
use super::socket::Socket;
use super::ticket::{Name, Ticket};
use crate::sync::Unpoisoned;
use crate::tuning::{EXPORTER_TIMEOUT, IMPORT_END_TIMEOUT};

struct Connection {
    socket: Socket,
    /// Held from a request until its answer.
    turn: Mutex<()>,
    /// Imports that have ended, and that the exporter has not been told of yet.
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
        let (socket, (turn, untold)) = (Socket::connect(exporter)?, Default::default());
        let connection = Arc::new(Self { socket, turn, untold });
        known.retain(|_, it| it.strong_count() > 0);
        known.insert(exporter, Arc::downgrade(&connection));
        Ok(connection)
    }

    fn send(&self, import: u64, request: Request, deadline: Instant) -> io::Result<()> {
        loop {
            match self.socket.send(&request.write(import), &[]) {
                Err(why) if why.kind() == io::ErrorKind::WouldBlock => {
                    self.socket.wait(PollFlags::OUT, deadline)?;
                }
                outcome => return outcome,
            }
        }
    }

    /// Tells the exporter of `ended`, and of all that it missed. It waits only for one that has
    /// kept up so far or has just answered, so that a stopped one does not hold up every drop.
    fn tell(&self, ended: Option<u64>, has_answered: bool) {
        let mut untold = self.untold.lock().unpoisoned();
        let is_running = has_answered || untold.is_empty();
        let timeout = if is_running { IMPORT_END_TIMEOUT } else { Duration::ZERO };
        untold.extend(ended);
        while let Some(&import) = untold.last()
            && self.send(import, Request::Done, Instant::now() + timeout).is_ok()
        {
            untold.pop();
        }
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
        let Self { connection, token, number } = self;
        let _turn = connection.turn.lock().unpoisoned();
        let deadline = Instant::now() + EXPORTER_TIMEOUT;
        connection.send(*number, Request::Chunks { token: *token, first }, deadline)?;
        loop {
            connection.socket.wait(PollFlags::IN, deadline)?;
            let (words, files) = connection.socket.receive()?;
            let (import, answer) = Answer::read(&words).ok_or(io::ErrorKind::InvalidData)?;
            if import == *number {
                connection.tell(None, true);
                return Ok((answer, files));
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.connection.tell(Some(self.number), false);
    }
}
