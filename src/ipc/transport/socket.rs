//! A Unix socket that carries whole messages with descriptors. Only the waits block.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::descriptor::{Descriptor, NoFork};
use super::message::{MAX_FILES, MAX_WORDS};
use super::ticket::Name;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));

pub(super) struct Socket(Descriptor);

/// An abstract address leaves no file behind, and goes with its process.
fn address(name: Name) -> io::Result<SocketAddrUnix> {
    let name = format!("vmpool-{:032x}", u128::from_be_bytes(name));
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

impl Socket {
    fn new() -> io::Result<Self> {
        let make = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        Descriptor::open(make).map(Self)
    }

    pub fn listen(name: Name) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &address(name)?)?;
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(socket)
    }

    pub fn connect(name: Name) -> io::Result<Self> {
        let socket = Self::new()?;
        net::connect(&socket, &address(name)?)?;
        socket.if_same_user()
    }

    pub fn accept(&self) -> io::Result<Self> {
        Self(Descriptor::open(|| net::accept_with(self, FLAGS))?).if_same_user()
    }

    fn if_same_user(self) -> io::Result<Self> {
        // Not rustix's call, whose type cannot hold the process id 0 of another container.
        let mut peer = libc::ucred { pid: 0, uid: !0, gid: !0 };
        let (fd, mut len) = (self.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the pointers are to locals, of the type and length that this option has.
        let is_same = unsafe {
            let to = (&raw mut peer).cast();
            libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut len) == 0
                && peer.uid == libc::geteuid()
        };
        let refusal = || io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's");
        is_same.then_some(self).ok_or_else(refusal)
    }

    /// Waits until a call of that kind would not block.
    pub fn wait(&self, until: PollFlags, deadline: Instant) -> io::Result<()> {
        let is_ready = Self::wait_for_any([self], until, Some(deadline))? == [true];
        if is_ready { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
    }

    /// Says for each socket whether it is ready. At the deadline none may be.
    pub fn wait_for_any<'a>(
        sockets: impl IntoIterator<Item = &'a Self>,
        until: PollFlags,
        deadline: Option<Instant>,
    ) -> io::Result<Vec<bool>> {
        let mut polled: Vec<_> = sockets.into_iter().map(|it| PollFd::new(it, until)).collect();
        retry_on_intr(|| {
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            poll(&mut polled, left.and_then(|left| Timespec::try_from(left).ok()).as_ref())
        })?;
        Ok(polled.iter().map(|it| !it.revents().is_empty()).collect())
    }

    /// `files` are at most [`MAX_FILES`].
    pub fn send(&self, words: &[u64], files: &[Descriptor]) -> io::Result<()> {
        let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&files));
        }
        let data = [IoSlice::new(bytemuck::cast_slice(words))];
        retry_on_intr(|| net::sendmsg(self, &data, &mut control, SendFlags::NOSIGNAL))?;
        Ok(())
    }

    /// The next message. It lacks the descriptors that this process had no room for.
    pub fn receive(&self) -> io::Result<(Vec<u64>, Vec<Descriptor>)> {
        let (mut words, mut files) = (vec![0; MAX_WORDS], Vec::new());
        let mut space = [MaybeUninit::uninit(); CONTROL_LEN];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(bytemuck::cast_slice_mut(&mut words))];
        let mut no_fork = NoFork::begin();
        let got =
            retry_on_intr(|| net::recvmsg(self, data, &mut control, RecvFlags::CMSG_CLOEXEC))?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                files.extend(fds.map(|fd| no_fork.adopt(fd)));
            }
        }
        drop(no_fork);
        words.truncate(got.bytes / size_of::<u64>());
        if got.bytes > 0 { Ok((words, files)) } else { Err(io::ErrorKind::ConnectionReset.into()) }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
