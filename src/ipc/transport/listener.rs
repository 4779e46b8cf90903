//! The process's one listening thread, which answers importers, passes orders on, and waits for no peer.

use std::cell::Cell;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use rustc_hash::FxHashMap;
use rustix::event::PollFlags;

use super::descriptor::{Descriptor, wait_for_any};
use super::message::{Answer, Request, read_order};
use super::offer::{Loan, lend};
use super::service;
use super::sign::Key;
use super::socket::Socket;
use super::ticket::{Name, random_name};
use crate::exit;
use crate::sync::Unpoisoned;
use crate::tuning::{DEAD_IMPORTER_GRACE, LISTENER_BACKOFF};

thread_local! {
    /// The listener may drop a pool with its imports, and must never wait for an exporter then.
    pub(super) static IS_THIS_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// By the numbers that their importer gave them.
type Imports = FxHashMap<u64, Loan>;

/// A process that imports, or has yet to say what it wants.
struct Peer {
    socket: Socket,
    /// Readable once it has ended, if the kernel can say so.
    process: Option<Descriptor>,
    /// A chunk of its newest import, with that import's number. The driver exports a chunk in 30 µs
    /// while such a descriptor is open, and takes over a millisecond while none is.
    kept_open: Option<(u64, Descriptor)>,
    imports: Imports,
    /// What it has asked of a pool, in place of any import.
    order: Option<(Key, Vec<u64>)>,
}

/// The blocks of importers that have hung up without ending their imports. A dying process can lose
/// its sockets long before the driver stops its kernels.
#[derive(Default)]
struct Abandoned {
    /// With their process, which has yet to end.
    dying: Vec<(Descriptor, Imports)>,
    /// With the time at which they are let go, the earliest first.
    dead: VecDeque<(Instant, Imports)>,
}

impl Abandoned {
    fn add(&mut self, Peer { process, mut imports, .. }: Peer) {
        imports.retain(|_, loan| loan.is_reused());
        match process {
            _ if imports.is_empty() => {}
            Some(process) => self.dying.push((process, imports)),
            None => self.dead.push_back((Instant::now() + DEAD_IMPORTER_GRACE, imports)),
        }
    }

    /// `has_ended` answers for each of the dying in turn.
    fn update(&mut self, mut has_ended: impl FnMut() -> bool) {
        let (now, ended) = (Instant::now(), self.dying.extract_if(.., |_| has_ended()));
        self.dead.extend(ended.map(|(_, imports)| (now + DEAD_IMPORTER_GRACE, imports)));
        self.dead.retain(|(until, _)| now < *until);
    }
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
    exit::spawn("vmpool-listen", move || listen(&door))?;
    Ok(*running.insert(name))
}

fn listen(door: &Socket) {
    IS_THIS_THREAD.set(true);
    let (mut peers, mut abandoned) = (Vec::<Peer>::new(), Abandoned::default());
    loop {
        let dying = abandoned.dying.iter().map(|(process, _)| process.as_fd());
        let fds = dying.chain(peers.iter().map(|peer| &peer.socket).chain([door]).map(AsFd::as_fd));
        let Ok(ready) = wait_for_any(fds, PollFlags::IN, abandoned.dead.front().map(|it| it.0))
        else {
            thread::sleep(LISTENER_BACKOFF);
            continue;
        };
        let mut ready = ready.into_iter();
        let mut is_next_ready = || ready.next() == Some(true);
        exit::unless_exiting(|| {
            abandoned.update(&mut is_next_ready);
            for peer in peers.extract_if(.., |peer| is_next_ready() && !peer.serve()) {
                match peer.order {
                    Some((pool, order)) => service::reply(peer.socket, pool, order),
                    None => abandoned.add(peer),
                }
            }
        });
        match is_next_ready().then(|| door.accept()) {
            Some(Ok(socket)) => {
                let (process, imports) = (socket.peer_process().ok(), Imports::default());
                peers.push(Peer { socket, process, kept_open: None, imports, order: None });
            }
            Some(Err(why)) if why.kind() != ErrorKind::PermissionDenied => {
                thread::sleep(LISTENER_BACKOFF)
            }
            _ => {}
        }
    }
}

impl Peer {
    /// Carries out one request. False only if the peer has given an order, or has hung up: until then
    /// it may use its blocks.
    fn serve(&mut self) -> bool {
        let words = match self.socket.receive() {
            Ok((words, _)) => words,
            Err(why) => return why.kind() != ErrorKind::ConnectionReset,
        };
        match Request::read(&words) {
            Some((import, Request::Chunks { token, first })) => self.give(import, token, first),
            Some((import, Request::Done)) => self.end(import),
            None => self.order = read_order(&words).filter(|_| self.imports.is_empty()),
        }
        self.order.is_none()
    }

    fn give(&mut self, import: u64, token: Name, first: usize) {
        let loan = match self.imports.entry(import) {
            Entry::Occupied(known) => Ok(known.into_mut()),
            Entry::Vacant(new) => lend(token).map(|loan| new.insert(loan)),
        };
        let (answer, mut files) = loan.map_or_else(|no| (no, Vec::new()), |it| it.export(first));
        if let Err(why) = self.socket.send(&answer.write(import), &files) {
            // If this fails too, the peer has gone or has stopped reading.
            let answer = Answer::SystemFailed(why.raw_os_error().unwrap_or(0));
            _ = self.socket.send(&answer.write(import), &[]);
        }
        if let Some(file) = files.pop() {
            self.kept_open = Some((import, file));
        }
    }

    fn end(&mut self, import: u64) {
        // An open descriptor would keep its chunk from the driver after a trim.
        self.kept_open.take_if(|(newest, _)| *newest == import);
        self.imports.remove(&import);
    }
}
