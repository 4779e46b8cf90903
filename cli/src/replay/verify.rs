//! `--verify`: no two live blocks overlap, and each keeps the bytes stamped into it.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use vmpool::DeviceBuffer;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::trace::Trace;

use crate::allocator::Pooled;
use crate::player::Observer;

/// The length of one stamp. `stamp.ptx` has the same.
pub const STAMP: usize = 8;

pub type Block = DeviceBuffer<u8>;

/// A way to stamp blocks. A check may be queued, so damage is collected afterwards.
pub trait Stamper {
    fn stamp(&mut self, block: &mut Block, tag: u64) -> Result<()>;
    /// `op` is the operation that allocated the block.
    fn check(&mut self, block: &Block, tag: u64, op: usize) -> Result<()>;
    /// The lowest `op` of any check that failed. Every stream must be idle.
    fn first_damaged(&mut self) -> Result<Option<usize>>;
}

/// Stamps both ends only, since each page touched on the host backend costs real memory.
#[derive(Default)]
pub struct BothEnds {
    first_damaged: Option<usize>,
}

impl BothEnds {
    /// A byte depends only on its offset, so the two stamps of a short block may overlap.
    fn stamps(size: usize, tag: u64) -> [(usize, Vec<u8>); 2] {
        let byte = |offset| (tag.wrapping_mul(offset as u64 + 1) >> 56) as u8;
        [0, size.saturating_sub(STAMP)]
            .map(|at| (at, (at..size.min(at + STAMP)).map(byte).collect()))
    }
}

impl Stamper for BothEnds {
    fn stamp(&mut self, block: &mut Block, tag: u64) -> Result<()> {
        for (at, bytes) in Self::stamps(block.len(), tag) {
            block.slice_mut(at..at + bytes.len())?.upload(&bytes)?;
        }
        Ok(())
    }

    fn check(&mut self, block: &Block, tag: u64, op: usize) -> Result<()> {
        for (at, wanted) in Self::stamps(block.len(), tag) {
            let found = &mut [0; STAMP][..wanted.len()];
            block.slice(at..at + found.len())?.download(found)?;
            if *found != wanted {
                self.first_damaged = Some(self.first_damaged.map_or(op, |first| first.min(op)));
            }
        }
        Ok(())
    }

    fn first_damaged(&mut self) -> Result<Option<usize>> {
        Ok(self.first_damaged)
    }
}

struct Live {
    end: u64,
    tag: u64,
    op: usize,
}

/// The observer that does both checks.
pub struct Verifier<'a> {
    trace: &'a Trace,
    stamper: Box<dyn Stamper>,
    by_address: BTreeMap<u64, Live>,
    /// Counts blocks over all passes, so that one pass's stamps cannot satisfy the next.
    serial: u64,
}

impl<'a> Verifier<'a> {
    pub fn new(trace: &'a Trace, stamper: Box<dyn Stamper>) -> Self {
        Self { trace, stamper, by_address: BTreeMap::new(), serial: 0 }
    }

    /// Records a new block unless it overlaps a live one, and gives the tag to stamp it with.
    fn admit(&mut self, op: usize, start: u64, end: u64) -> Result<u64> {
        if let Some((_, below)) = self.by_address.range(..end).next_back()
            && below.end > start
        {
            let place = self.trace.place(below.op);
            return Err(Error::Fault(format!("this block overlaps the live block of {place}")));
        }
        self.serial += 1;
        let tag = BuildHasherDefault::<DefaultHasher>::new().hash_one(self.serial);
        self.by_address.insert(start, Live { end, tag, op });
        Ok(tag)
    }
}

impl Observer<Pooled> for Verifier<'_> {
    fn allocated(&mut self, op: usize, block: &mut Block) -> Result<()> {
        if block.is_empty() {
            return Ok(());
        }
        let tag = self.admit(op, block.address(), block.address() + block.len() as u64)?;
        self.stamper.stamp(block, tag)
    }

    fn freeing(&mut self, block: &mut Block) -> Result<()> {
        if block.is_empty() {
            return Ok(());
        }
        let live = self.by_address.remove(&block.address());
        let live = live.ok_or_else(|| Error::Fault("this block's address has changed".into()))?;
        self.stamper.check(block, live.tag, live.op)
    }

    fn finished(&mut self) -> Result<()> {
        let Some(op) = self.stamper.first_damaged()? else { return Ok(()) };
        Err(Error::Fault(format!("{}: this block's contents changed", self.trace.locate(op))))
    }
}

#[cfg(test)]
pub mod tests {
    use std::path::Path;

    use indicatif::ProgressBar;

    use super::*;
    use crate::allocator::{Backend, Settings};
    use crate::player::Player;

    pub const SIZE: usize = (5 << 20) + 3;

    /// Stamps as `S` does, and then flips one bit of the large block at the offset, if any.
    struct Damaging<S>(S, Option<usize>);

    impl<S: Stamper> Stamper for Damaging<S> {
        fn stamp(&mut self, block: &mut Block, tag: u64) -> Result<()> {
            self.0.stamp(block, tag)?;
            let Some(at) = self.1.filter(|_| block.len() == SIZE) else { return Ok(()) };
            let byte = block.get(at)?;
            Ok(block.slice_mut(at..=at)?.upload(&[byte ^ 1])?)
        }

        fn check(&mut self, block: &Block, tag: u64, op: usize) -> Result<()> {
            self.0.check(block, tag, op)
        }

        fn first_damaged(&mut self) -> Result<Option<usize>> {
            self.0.first_damaged()
        }
    }

    /// Checks that `stamper` passes a sound pool and catches a flipped bit at each of `offsets`.
    pub fn catches_damage<S: Stamper + 'static>(
        backend: &Backend,
        stamper: impl Fn() -> S,
        offsets: &[usize],
    ) {
        let text = format!("a 0 3 0\na 1 {SIZE} 1\na 2 0 0\na 3 11 0\nf 0\nf 2");
        let trace = Trace::read(Path::new("t"), text.as_bytes()).unwrap();
        let play = |offset| {
            let pool = Pooled::new(backend, Settings::default(), trace.streams).unwrap();
            let mut verifier = Verifier::new(&trace, Box::new(Damaging(stamper(), offset)));
            Player::new(pool, &trace, &ProgressBar::hidden()).pass(&mut verifier)
        };
        play(None).unwrap();
        for &offset in offsets {
            let error = play(Some(offset)).unwrap_err();
            assert_eq!(error.to_string(), "t:2: this block's contents changed");
            assert_eq!(error.exit_code(), 3);
        }
    }

    #[test]
    fn a_flipped_bit_at_either_end_is_caught() {
        catches_damage(&Backend::host(1 << 30), BothEnds::default, &[0, 7, SIZE - 8, SIZE - 1]);
    }

    #[test]
    fn an_overlap_of_one_byte_is_caught() {
        let trace = Trace::read(Path::new("t"), &b"a 0 100 0\na 1 101 0\na 2 1 0"[..]).unwrap();
        let mut verifier = Verifier::new(&trace, Box::new(BothEnds::default()));
        verifier.admit(0, 100, 200).and(verifier.admit(1, 200, 301)).unwrap();
        let message = verifier.admit(2, 300, 301).unwrap_err().to_string();
        assert_eq!(message, "this block overlaps the live block of line 2");
    }

    #[test]
    fn a_block_that_overlaps_stops_the_replay_at_its_line() {
        let trace = Trace::read(Path::new("t"), &b"a 0 0 0\na 1 8 0"[..]).unwrap();
        let mut verifier = Verifier::new(&trace, Box::new(BothEnds::default()));
        verifier.admit(0, 0, u64::MAX).unwrap();
        let pool = Pooled::new(&Backend::host(1 << 30), Settings::default(), 1).unwrap();
        let outcome = Player::new(pool, &trace, &ProgressBar::hidden()).pass(&mut verifier);
        assert!(outcome.unwrap_err().to_string().starts_with("t:2: this block overlaps"));
    }
}
