//! Addresses, chunks and mappings, made of real virtual memory.
//!
//! Chunks are stretches of one sparse file, so two mappings of a chunk share their bytes and an
//! 80 GiB card costs only the pages that are touched.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::super::{Address, ChunkHandle, Code, Outcome, Stretch};
use super::file::{Backing, ForeignFiles};
use crate::bytes::MIB;

pub const GRANULE: usize = 2 * MIB;

/// A set of device ordinals.
pub type Devices = u64;

/// Whose memory a chunk uses up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bank {
    Card(u32),
    Host,
    /// Its exporter's.
    Foreign,
}

struct Chunk {
    /// The file of an imported chunk. All others are in the space's own.
    foreign: Option<Arc<File>>,
    /// In the file.
    offset: u64,
    len: usize,
    bank: Bank,
    /// The handle and each mapping count as one. The memory goes with the last.
    references: usize,
    has_handle: bool,
}

struct Mapping {
    len: usize,
    chunk: ChunkHandle,
    open_to: Devices,
}

#[derive(Default)]
pub struct Space {
    /// Made on first use.
    file: Option<Backing>,
    foreign_files: ForeignFiles,
    /// No handle is used twice, so a stale one is always caught.
    last_handle: u64,
    chunks: HashMap<ChunkHandle, Chunk>,
    reservations: BTreeMap<Address, usize>,
    mappings: BTreeMap<Address, Mapping>,
    used: HashMap<Bank, usize>,
    reserved: usize,
}

fn require(condition: bool) -> Outcome {
    if condition { Ok(()) } else { Err(Code::INVALID_VALUE) }
}

fn is_granules(len: usize) -> bool {
    len > 0 && len.is_multiple_of(GRANULE)
}

/// Maps `len` bytes of a file from an offset, or else inaccessible memory that costs nothing.
///
/// # Safety
/// `at`, if given, starts a range that the caller owns: whatever was there is replaced.
unsafe fn mmap(at: Option<Address>, len: usize, file: Option<(&File, u64)>) -> Outcome<Address> {
    let (protection, flags, fd, offset) = match file {
        Some((file, offset)) => {
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd(), offset)
        }
        None => (libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
    };
    let flags = flags | libc::MAP_NORESERVE | if at.is_some() { libc::MAP_FIXED } else { 0 };
    // SAFETY: the range is the caller's, or the kernel picks an unused one.
    let got = unsafe { libc::mmap(at.unwrap_or(0) as _, len, protection, flags, fd, offset as _) };
    if got == libc::MAP_FAILED { Err(Code::OUT_OF_MEMORY) } else { Ok(got as Address) }
}

impl Space {
    pub fn used(&self, bank: Bank) -> usize {
        self.used.get(&bank).copied().unwrap_or(0)
    }

    pub fn reserved(&self) -> usize {
        self.reserved
    }

    pub fn reserve(&mut self, len: usize, align: usize) -> Outcome<Address> {
        require(is_granules(len) && (align == 0 || align.is_power_of_two()))?;
        let align = align.max(GRANULE);
        let padded = len.checked_add(align).ok_or(Code::OUT_OF_MEMORY)?;
        // SAFETY: no address is given.
        let base = unsafe { mmap(None, padded, None) }?;
        let start = base.next_multiple_of(align);
        // SAFETY: both ends are padding from the mapping just made. An empty one is refused.
        unsafe {
            libc::munmap(base as _, start - base);
            libc::munmap((start + len) as _, base + padded - (start + len));
        }
        self.reservations.insert(start, len);
        self.reserved += len;
        Ok(start)
    }

    pub fn unreserve(&mut self, start: Address, len: usize) -> Outcome {
        require(self.reservations.get(&start) == Some(&len))?;
        require(self.overlapping(start, len).next().is_none())?;
        // SAFETY: the range is a reservation of ours with nothing mapped in it.
        unsafe { libc::munmap(start as _, len) };
        self.reservations.remove(&start);
        self.reserved -= len;
        Ok(())
    }

    pub fn create(&mut self, len: usize, bank: Bank, capacity: usize) -> Outcome<ChunkHandle> {
        require(is_granules(len))?;
        if len > capacity.saturating_sub(self.used(bank)) {
            return Err(Code::OUT_OF_MEMORY);
        }
        let offset = self.file()?.take(len as u64)?;
        Ok(self.add(None, Stretch { offset, len }, bank))
    }

    pub fn export(&mut self, handle: ChunkHandle) -> Outcome<(OwnedFd, Stretch)> {
        let &mut Chunk { offset, len, bank, .. } = self.chunk(handle)?;
        require(matches!(bank, Bank::Card(_)))?;
        let file = self.file()?.file.try_clone().map_err(|_| Code::OPERATING_SYSTEM)?;
        Ok((file.into(), Stretch { offset, len }))
    }

    pub fn import(&mut self, file: BorrowedFd<'_>, stretch: Stretch) -> Outcome<ChunkHandle> {
        require(is_granules(stretch.len))?;
        let file = self.foreign_files.open(file, stretch)?;
        Ok(self.add(Some(file), stretch, Bank::Foreign))
    }

    fn add(&mut self, foreign: Option<Arc<File>>, stretch: Stretch, bank: Bank) -> ChunkHandle {
        self.last_handle += 1;
        let (handle, Stretch { offset, len }) = (ChunkHandle(self.last_handle), stretch);
        let chunk = Chunk { foreign, offset, len, bank, references: 1, has_handle: true };
        self.chunks.insert(handle, chunk);
        *self.used.entry(bank).or_default() += len;
        handle
    }

    pub fn release(&mut self, handle: ChunkHandle) -> Outcome {
        self.chunk(handle)?.has_handle = false;
        self.let_go(handle);
        Ok(())
    }

    pub fn map(&mut self, start: Address, len: usize, handle: ChunkHandle) -> Outcome {
        if self.chunk(handle)?.len != len {
            return Err(Code::NOT_SUPPORTED);
        }
        require(start.is_multiple_of(GRANULE) && self.is_in_reservation(start, len))?;
        require(self.overlapping(start, len).next().is_none())?;
        let (offset, foreign) = self.chunk(handle).map(|it| (it.offset, it.foreign.clone()))?;
        let file = match &foreign {
            Some(file) => file,
            None => &self.file()?.file,
        };
        // SAFETY: the range lies in a reservation of ours, with nothing mapped in it.
        unsafe { mmap(Some(start), len, Some((file, offset))) }?;
        self.chunk(handle)?.references += 1;
        self.mappings.insert(start, Mapping { len, chunk: handle, open_to: 0 });
        Ok(())
    }

    pub fn set_access(&mut self, start: Address, len: usize, devices: Devices) -> Outcome {
        let whole = self.whole_mappings(start, len)?;
        require(whole.iter().map(|at| self.mappings[at].len).sum::<usize>() == len)?;
        for (_, mapping) in self.mappings.range_mut(start..start + len) {
            mapping.open_to |= devices;
        }
        Ok(())
    }

    pub fn unmap(&mut self, start: Address, len: usize) -> Outcome {
        let whole = self.whole_mappings(start, len)?;
        // SAFETY: the range lies in a reservation of ours.
        unsafe { mmap(Some(start), len, None) }?;
        for at in whole {
            if let Some(mapping) = self.mappings.remove(&at) {
                self.let_go(mapping.chunk);
            }
        }
        Ok(())
    }

    /// The length of the mapping that starts at `start`.
    pub fn mapping_len(&self, start: Address) -> Outcome<usize> {
        self.mappings.get(&start).map(|mapping| mapping.len).ok_or(Code::INVALID_VALUE)
    }

    /// The range as a pointer, if all of it is mapped and open to `device`.
    pub fn reach(&self, start: Address, len: usize, device: u32) -> Outcome<*mut u8> {
        let end = start.checked_add(len).ok_or(Code::ILLEGAL_ADDRESS)?;
        let reached: usize = (self.overlapping(start, len))
            .filter(|(_, mapping)| mapping.open_to >> device & 1 == 1)
            .map(|(at, mapping)| (at + mapping.len).min(end) - at.max(start))
            .sum();
        if reached == len { Ok(start as *mut u8) } else { Err(Code::ILLEGAL_ADDRESS) }
    }

    /// The driver refuses a fill that runs from one chunk of host memory into the next.
    pub fn check_fill(&self, start: Address, len: usize) -> Outcome {
        let on_host = |(_, it): &(_, &Mapping)| self.chunks[&it.chunk].bank == Bank::Host;
        require(self.overlapping(start, len).filter(on_host).nth(1).is_none())
    }

    fn file(&mut self) -> Outcome<&mut Backing> {
        let file = self.file.take().map_or_else(Backing::new, Ok)?;
        Ok(self.file.insert(file))
    }

    fn chunk(&mut self, handle: ChunkHandle) -> Outcome<&mut Chunk> {
        self.chunks.get_mut(&handle).filter(|chunk| chunk.has_handle).ok_or(Code::INVALID_VALUE)
    }

    fn let_go(&mut self, handle: ChunkHandle) {
        let Some(chunk) = self.chunks.get_mut(&handle) else { return };
        chunk.references -= 1;
        if chunk.references == 0 {
            if let (None, Some(file)) = (&chunk.foreign, &mut self.file) {
                file.give_back(chunk.offset, chunk.len as u64);
            }
            *self.used.entry(chunk.bank).or_default() -= chunk.len;
            self.chunks.remove(&handle);
        }
    }

    fn is_in_reservation(&self, start: Address, len: usize) -> bool {
        let around = self.reservations.range(..=start).next_back();
        around.is_some_and(|(base, size)| start.saturating_add(len) <= base + size)
    }

    fn overlapping(&self, start: Address, len: usize) -> impl Iterator<Item = (Address, &Mapping)> {
        (self.mappings.range(..start + len).rev())
            .take_while(move |&(at, mapping)| at + mapping.len > start)
            .map(|(&at, mapping)| (at, mapping))
    }

    /// The mappings in a reserved range, unless the range cuts through one.
    fn whole_mappings(&self, start: Address, len: usize) -> Outcome<Vec<Address>> {
        require(is_granules(len) && self.is_in_reservation(start, len))?;
        (self.overlapping(start, len))
            .map(|(at, mapping)| {
                require(at >= start && at + mapping.len <= start + len).map(|()| at)
            })
            .collect()
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        for (&start, &len) in &self.reservations {
            // SAFETY: every buffer keeps its pool, and so this space, alive.
            unsafe { libc::munmap(start as _, len) };
        }
    }
}
