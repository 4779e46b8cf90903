//! Chunks as file descriptors.
//!
//! A driver's descriptor stands for one chunk, where the host backend's stands for all. So the file
//! is opened anew, and its position names the chunk: its offset, plus its length in granules.

use std::ffi::{c_int, c_uint};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};

use vmpool_sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as DESCRIPTOR;

use crate::backend::{Backend, ChunkHandle, Code, Outcome, Stretch};
use crate::driver::{Driver, Out, export, require};

export!(
    fn cuMemExportToShareableHandle(
        &mut self,
        fd: Out<c_int>,
        chunk: u64,
        kind: c_uint,
        flags: u64,
    ) -> Outcome {
        require(kind == DESCRIPTOR && flags == 0, Code::INVALID_VALUE)?;
        let (all, Stretch { offset, len }) = self.card.lock().space.export(ChunkHandle(chunk))?;
        let position = SeekFrom::Start(offset + (len / self.card.granule()) as u64);
        let path = format!("/proc/self/fd/{}", all.as_raw_fd());
        let file = File::options().read(true).write(true).open(path);
        let file = file.and_then(|mut file| file.seek(position).map(|_| file));
        fd.set(file.map_err(|_| Code::OPERATING_SYSTEM)?.into_raw_fd())
    }

    fn cuMemImportFromShareableHandle(
        &mut self,
        chunk: Out<u64>,
        fd: usize,
        kind: c_uint,
    ) -> Outcome {
        let fd = c_int::try_from(fd).map_err(|_| Code::INVALID_VALUE)?;
        // SAFETY: it takes no pointer.
        let position = unsafe { libc::lseek(fd, 0, libc::SEEK_CUR) };
        require(kind == DESCRIPTOR && position > 0, Code::INVALID_VALUE)?;
        let (position, granule) = (position as usize, self.card.granule());
        let granules = position % granule;
        let stretch = Stretch { offset: (position - granules) as u64, len: granules * granule };
        // SAFETY: the descriptor is open, and the caller keeps it so during the call.
        chunk.set(self.card.import(unsafe { BorrowedFd::borrow_raw(fd) }, stretch)?.0)
    }
);
