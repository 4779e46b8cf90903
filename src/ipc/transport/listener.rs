//! The exporter's one thread, which answers all importers and waits for none.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use rustc_hash::FxHashMap;
use rustix::event::PollFlags;

use super::message::{Answer, Request};
use super::offer::{OFFERS, Offer};
use super::socket::Socket;
use super::ticket::{Name, random_name};
use crate::exit;
use crate::sync::Unpoisoned;
use crate::tuning::{DEAD_IMPORTER_GRACE, LISTENER_BACKOFF};

/// By the numbers that their importer gave them.
type Imports = FxHashMap<u64, Arc<Offer>>;

/// An importing process.
struct Peer {
    socket: Socket,
    imports: Imports,
}

/// Starts the thread unless it is running, and gives its socket's name.
pub(super) fn start() -> io::Result<Name> {
    static RUNNING: Mutex<Option<Name>> = Mutex::new(None);
    let mut running = RUNNING.lock().unpoisoned();
    if let Some(name) = *running {
        return Ok(name);
    }
    let name = random_name()?;
    let door = Socket::listen(name)?;
    thread::Builder::new().name("vmpool-export".into()).spawn(move || listen(&door))?;
    exit::watch();
    Ok(*running.insert(name))
}

fn listen(door: &Socket) {
    let (mut peers, mut departed) = (Vec::<Peer>::new(), VecDeque::<(Instant, Imports)>::new());
    loop {
        let sockets = peers.iter().map(|peer| &peer.socket).chain([door]);
        let Ok(ready) =
            Socket::wait_for_any(sockets, PollFlags::IN, departed.front().map(|it| it.0))
        else {
            thread::sleep(LISTENER_BACKOFF);
            continue;
        };
        let mut ready = ready.into_iter();
        exit::unless_exiting(|| {
            let gone = peers.extract_if(.., |peer| ready.next() == Some(true) && !peer.serve());
            let left = gone.map(|peer| peer.imports).filter(|imports| !imports.is_empty());
            departed.extend(left.map(|imports| (Instant::now() + DEAD_IMPORTER_GRACE, imports)));
            departed.retain(|(until, _)| Instant::now() < *until);
        });
        match (ready.next() == Some(true)).then(|| door.accept()) {
            Some(Ok(socket)) => peers.push(Peer { socket, imports: Imports::default() }),
            Some(Err(why)) if why.kind() != ErrorKind::PermissionDenied => {
                thread::sleep(LISTENER_BACKOFF)
            }
            _ => {}
        }
    }
}

impl Peer {
    /// Carries out one request. False only if the peer has hung up: until then it may use its blocks.
    fn serve(&mut self) -> bool {
        match self.socket.receive().map(|(words, _)| Request::read(&words)) {
            Ok(Some((import, Request::Chunks { token, first }))) => self.give(import, token, first),
            Ok(Some((import, Request::Done))) => drop(self.imports.remove(&import)),
            Ok(None) => {}
            Err(why) => return why.kind() != ErrorKind::ConnectionReset,
        }
        true
    }

    fn give(&mut self, import: u64, token: Name, first: usize) {
        if !self.imports.contains_key(&import) {
            let offer = OFFERS.lock().unpoisoned().get(&token).cloned();
            self.imports.extend(offer.map(|offer| (import, offer)));
        }
        let offer = self.imports.get(&import);
        let (answer, files) = offer.map_or((Answer::Gone, Vec::new()), |it| it.export(first));
        if let Err(why) = self.socket.send(&answer.write(import), &files) {
            // If this fails too, the peer has gone or has stopped reading.
            let answer = Answer::SystemFailed(why.raw_os_error().unwrap_or(0));
            _ = self.socket.send(&answer.write(import), &[]);
        }
    }
}
