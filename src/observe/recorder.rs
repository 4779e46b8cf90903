//! Writes a pool's trace, in the text format that `vmpool replay` reads.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::driver::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::placement::Owner;
use crate::span::Span;

const HEADER: &str = "# vmpool trace 3\n";

/// Tells a stream from every other, those of other pools included.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamName {
    /// Any number that no other live pool has.
    pub pool: usize,
    pub owner: Owner,
}

struct Recorded {
    id: u64,
    end: Address,
    owner: StreamName,
    /// One line for each is enough: a recorded stream is waited for as of the free, not of the use.
    uses: BTreeSet<StreamName>,
}

/// It holds nothing back, so the trace is whole however the process ends.
pub(super) struct Recorder {
    path: PathBuf,
    /// After a failed write the trace has a gap, so it ends there.
    file: io::Result<File>,
    blocks: BTreeMap<Address, Recorded>,
    next_id: u64,
    /// Numbers, from 1, the other pools whose streams have used our blocks.
    other_pools: HashMap<usize, u64>,
}

impl Recorder {
    pub fn start(path: &Path) -> Result<Self> {
        let (blocks, next_id, other_pools) = Default::default();
        let file = File::create(path);
        let mut recorder = Self { path: path.into(), file, blocks, next_id, other_pools };
        recorder.write(HEADER);
        recorder.check().map(|()| recorder)
    }

    pub fn allocated(&mut self, block: Span, owner: StreamName) {
        let id = self.next_id;
        self.next_id += 1;
        let recorded = Recorded { id, end: block.end(), owner, uses: BTreeSet::new() };
        self.blocks.insert(block.start, recorded);
        self.write(&format!("a {id} {} {}\n", block.len, owner.owner.index()));
    }

    /// `address` may be anywhere in the block.
    pub fn used(&mut self, address: Address, user: StreamName) {
        let Some((_, block)) = self.blocks.range_mut(..=address).next_back() else { return };
        if address >= block.end || user == block.owner || !block.uses.insert(user) {
            return;
        }
        let (id, next) = (block.id, self.other_pools.len() as u64 + 1);
        let is_own = user.pool == block.owner.pool;
        let pool = if is_own { 0 } else { *self.other_pools.entry(user.pool).or_insert(next) };
        self.write(&format!("u {id} {}\n", (pool << 32) + user.owner.index() as u64));
    }

    pub fn freed(&mut self, address: Address) {
        if let Some(Recorded { id, .. }) = self.blocks.remove(&address) {
            self.write(&format!("f {id}\n"));
        }
    }

    pub fn trimmed(&mut self) {
        self.write("t\n");
    }

    /// Fails if any write has.
    pub fn check(&self) -> Result<()> {
        self.file.as_ref().map(drop).map_err(|why| {
            Error::new(ErrorKind::Io, format_args!("cannot write {}: {why}", self.path.display()))
        })
    }

    /// Hands `line` to the system in one call: `writeln!` would make one for each of its parts.
    fn write(&mut self, line: &str) {
        if let Ok(file) = &mut self.file
            && let Err(error) = file.write_all(line.as_bytes())
        {
            self.file = Err(error);
        }
    }
}
