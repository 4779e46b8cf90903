//! Runs a test in a process of its own, or its two sides in two.

use std::io::{Read, Write, stdin};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::{env, process, thread};

use vmpool::Ticket;

use super::{Rig, TIMEOUT};

/// Set in a child process, to the side of the test that it runs.
const SIDE: &str = "VMPOOL_TEST_SIDE";

/// The socket to the other side.
pub struct Link(UnixStream);

impl Link {
    pub fn send_bytes(&self, bytes: &[u8]) {
        (&self.0).write_all(bytes).expect("the other side has gone");
    }

    pub fn receive_bytes<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        (&self.0).read_exact(&mut bytes).expect("the other side has gone");
        bytes
    }

    pub fn send(&self, ticket: Ticket) {
        self.send_bytes(&ticket.to_bytes());
    }

    pub fn receive(&self) -> Ticket {
        Ticket::from_bytes(&self.receive_bytes()).unwrap()
    }

    /// Returns once both sides have called it.
    pub fn meet(&self) {
        self.send_bytes(b"!");
        assert_eq!(&self.receive_bytes(), b"!");
    }

    /// Returns once the other side has ended.
    pub fn outlive(&self) {
        assert_eq!((&self.0).read(&mut [0]).unwrap(), 0);
    }
}

/// Runs `case` in each of `count` new processes.
pub fn in_own_processes(count: usize, case: impl FnOnce(Rig)) {
    /// Most of a child's time on a GPU goes on starting the driver, which several can do at once.
    const AT_ONCE: usize = 10;
    let rig = Rig::new();
    if env::var_os(SIDE).is_some() {
        return case(rig);
    }
    for first in (0..count).step_by(AT_ONCE) {
        let batch = (first..count).take(AT_ONCE).map(|_| start("only", Stdio::null()));
        Vec::from_iter(batch).into_iter().for_each(finish);
    }
}

/// Runs each side in a new process, with a link to the other.
pub fn in_two_processes(first: impl FnOnce(Rig, Link), second: impl FnOnce(Rig, Link)) {
    let rig = Rig::new();
    if let Ok(side) = env::var(SIDE) {
        let socket = UnixStream::from(stdin().as_fd().try_clone_to_owned().unwrap());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        return if side == "first" { first(rig, Link(socket)) } else { second(rig, Link(socket)) };
    }
    let (one, other) = UnixStream::pair().unwrap();
    let sides = [("first", one), ("second", other)];
    sides
        .map(|(side, socket)| start(side, OwnedFd::from(socket).into()))
        .into_iter()
        .for_each(finish);
}

/// Runs the calling test again in a child process.
fn start(side: &str, input: Stdio) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    let test = thread::current().name().unwrap().to_owned();
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(SIDE, side);
    if side != "only" {
        // On the imitation driver too, the two sides then have one card.
        let card = format!("{}/cards/{}-{test}", env!("CARGO_TARGET_TMPDIR"), process::id());
        command.env("IMITATION_SHARED_CARD", card);
    }
    command.stdin(input).stdout(Stdio::piped()).spawn().unwrap()
}

/// The child must pass, or end by [`die`].
fn finish(child: Child) {
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    let has_died = output.status.signal() == Some(libc::SIGKILL) && text.contains("dying");
    let has_passed = output.status.success() && text.contains("running 1 test");
    assert!(has_passed || has_died, "{}: {text}", output.status);
}

/// Kills this process, with no clean-up.
pub fn die() {
    println!("dying");
    // SAFETY: it takes no pointer.
    unsafe { libc::raise(libc::SIGKILL) };
}
