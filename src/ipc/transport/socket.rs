//! A Unix socket that carries whole messages with descriptors. Only the waits block.

use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::descriptor::{Descriptor, NoFork, wait_for_any};
use super::message::{MAX_FILES, MAX_WORDS};
use super::ticket::Name;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const CONTROL_LEN: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));

pub(super) struct Socket(Descriptor);

/// An abstract address leaves no file behind, and goes with its process.
fn address(name: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

fn door(name: Name) -> String {
    format!("vmpool-{:032x}", u128::from_be_bytes(name))
}

impl Socket {
    fn new() -> io::Result<Self> {
        let make = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
        Descriptor::open(make).map(Self)
    }

    /// Holds an address, at which nobody can connect.
    pub fn bind(name: &str) -> io::Result<Self> {
        let socket = Self::new()?;
        net::bind(&socket, &address(name)?)?;
        Ok(socket)
    }

    pub fn listen(name: Name) -> io::Result<Self> {
        let socket = Self::bind(&door(name))?;
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(socket)
    }

    pub fn connect(name: Name) -> io::Result<Self> {
        let socket = Self::new()?;
        net::connect(&socket, &address(&door(name))?)?;
        socket.if_same_user()
    }

    pub fn accept(&self) -> io::Result<Self> {
        Self(Descriptor::open(|| net::accept_with(self, FLAGS))?).if_same_user()
    }

    fn if_same_user(self) -> io::Result<Self> {
        // SAFETY: it takes no pointer.
        let is_same = self.peer().is_ok_and(|peer| peer.uid == unsafe { libc::geteuid() });
        let refusal = || io::Error::new(io::ErrorKind::PermissionDenied, "it is another user's");
        is_same.then_some(self).ok_or_else(refusal)
    }

    /// Not by rustix's call, whose type cannot hold the process id 0 of another container.
    fn peer(&self) -> rustix::io::Result<libc::ucred> {
        // SAFETY: that is the option's type.
        unsafe { self.option(libc::SO_PEERCRED, libc::ucred { pid: 0, uid: !0, gid: !0 }) }
    }

    /// The ID of the process at the other end, if it has one in this container.
    pub fn peer_id(&self) -> Option<u32> {
        self.peer().ok().map(|peer| peer.pid.unsigned_abs()).filter(|&id| id != 0)
    }

    /// A descriptor that is readable once the process at the other end has ended. That takes
    /// Linux 5.3, or 6.5 if the process is in another container.
    pub fn peer_process(&self) -> io::Result<Descriptor> {
        let by_id = |_| {
            let id = Pid::from_raw(self.peer()?.pid).ok_or(Errno::SRCH)?;
            pidfd_open(id, PidfdFlags::empty())
        };
        // SAFETY: the option's value is a new descriptor.
        Descriptor::open(|| unsafe {
            self.option(libc::SO_PEERPIDFD, -1).map(|fd| OwnedFd::from_raw_fd(fd)).or_else(by_id)
        })
    }

    /// # Safety
    /// `T` is the type of the option's value.
    unsafe fn option<T>(&self, name: c_int, mut value: T) -> rustix::io::Result<T> {
        let (fd, mut len) = (self.as_fd().as_raw_fd(), size_of::<T>() as libc::socklen_t);
        let to = (&raw mut value).cast();
        // SAFETY: the pointers are to locals, of the type and length that this option has.
        let code = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, name, to, &mut len) };
        if code == 0 { Ok(value) } else { Err(Errno::NOPROTOOPT) }
    }

    /// Waits until a call of that kind would not block.
    pub fn wait(&self, until: PollFlags, deadline: Instant) -> io::Result<()> {
        let is_ready = wait_for_any([self.as_fd()], until, Some(deadline))? == [true];
        if is_ready { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
    }

    /// Whether a message or the end has come.
    pub fn is_readable(&self) -> bool {
        self.wait(PollFlags::IN, Instant::now()).is_ok()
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
        self.receive_up_to(MAX_WORDS)
    }

    pub fn receive_up_to(&self, max_words: usize) -> io::Result<(Vec<u64>, Vec<Descriptor>)> {
        let (mut words, mut files) = (vec![0; max_words], Vec::new());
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
