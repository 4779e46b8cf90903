//! The sparse files whose stretches are the host backend's chunks.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Weak};

use super::super::{Code, Outcome, Stretch};

pub struct Backing {
    pub file: File,
    len: u64,
    /// The lengths of the stretches that are not in use, by offset. No two touch.
    gaps: BTreeMap<u64, u64>,
}

impl Backing {
    pub fn new() -> Outcome<Self> {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"vmpool-host".as_ptr(), libc::MFD_CLOEXEC) };
        // SAFETY: the descriptor is new, so nothing else owns it.
        let file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) });
        Ok(Self { file: file.ok_or(Code::OUT_OF_MEMORY)?, len: 0, gaps: BTreeMap::new() })
    }

    /// The offset of `len` bytes of zeros.
    pub fn take(&mut self, len: u64) -> Outcome<u64> {
        let fit = self.gaps.iter().find(|&(&start, &gap)| gap >= len || start + gap == self.len);
        let (start, gap) = fit.map_or((self.len, 0), |(&start, &gap)| (start, gap));
        // Passing `ulimit -f` would end the process with a signal.
        let end = start.checked_add(len).filter(|&end| end <= self.len || end <= size_limit());
        let end = end.ok_or(Code::OUT_OF_MEMORY)?;
        if end > self.len {
            self.file.set_len(end).map_err(|_| Code::OUT_OF_MEMORY)?;
            self.len = end;
        }
        self.gaps.remove(&start);
        self.gaps.extend((gap > len).then(|| (end, gap - len)));
        Ok(start)
    }

    /// Nothing maps this stretch any more.
    pub fn give_back(&mut self, mut start: u64, mut len: u64) {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: it takes no pointer.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, start as _, len as _) };
        len += self.gaps.remove(&(start + len)).unwrap_or(0);
        if let Some((&before, &gap)) = self.gaps.range(..start).next_back()
            && before + gap == start
        {
            (start, len) = (before, gap + len);
        }
        self.gaps.insert(start, len);
    }
}

/// The files of imported chunks, by inode, so that all chunks of one share a descriptor.
#[derive(Default)]
pub struct ForeignFiles(BTreeMap<u64, Weak<File>>);

impl ForeignFiles {
    /// The file behind `fd`, if `stretch` lies in it.
    pub fn open(&mut self, fd: BorrowedFd<'_>, stretch: Stretch) -> Outcome<Arc<File>> {
        let file = File::from(fd.try_clone_to_owned().map_err(|_| Code::OPERATING_SYSTEM)?);
        let facts = file.metadata().map_err(|_| Code::OPERATING_SYSTEM)?;
        if stretch.offset.saturating_add(stretch.len as u64) > facts.len() {
            return Err(Code::INVALID_VALUE);
        }
        self.0.retain(|_, known| known.strong_count() > 0);
        let file = self.0.get(&facts.ino()).and_then(Weak::upgrade).unwrap_or_else(|| file.into());
        self.0.insert(facts.ino(), Arc::downgrade(&file));
        Ok(file)
    }
}

fn size_limit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the pointer is to a local of the type that the call writes.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}
