//! `--verify`: no two live blocks overlap, and each keeps the bytes stamped into it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use vmpool::DeviceBuffer;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::trace::Trace;

use crate::allocator::Allocator;
use crate::player::Observer;

/// The length of one stamp. `stamp.ptx` has the same.
pub const STAMP: usize = 8;

/// A block whose bytes can be reached.
pub trait Memory {
    fn address(&self) -> u64;
    fn size(&self) -> usize;
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()>;
}

impl Memory for DeviceBuffer<u8> {
    fn address(&self) -> u64 {
        DeviceBuffer::address(self)
    }

    fn size(&self) -> usize {
        self.len()
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.slice_mut(offset..offset + bytes.len())?.upload(bytes)?)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(self.slice(offset..offset + bytes.len())?.download(bytes)?)
    }
}

/// A way to stamp blocks. A check may be queued, so damage is collected afterwards.
pub trait Stamper<B> {
    fn stamp(&mut self, block: &mut B, tag: u64) -> Result<()>;
    /// `op` is the operation that allocated the block.
    fn check(&mut self, block: &B, tag: u64, op: usize) -> Result<()>;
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

impl<B: Memory> Stamper<B> for BothEnds {
    fn stamp(&mut self, block: &mut B, tag: u64) -> Result<()> {
        Self::stamps(block.size(), tag).iter().try_for_each(|(at, bytes)| block.write(*at, bytes))
    }

    fn check(&mut self, block: &B, tag: u64, op: usize) -> Result<()> {
        for (at, wanted) in Self::stamps(block.size(), tag) {
            let found = &mut [0; STAMP][..wanted.len()];
            block.read(at, found)?;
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
pub struct Verifier<'a, S> {
    trace: &'a Trace,
    stamper: S,
    by_address: BTreeMap<u64, Live>,
    /// Counts blocks over all passes, so that one pass's stamps cannot satisfy the next.
    serial: u64,
}

impl<'a, S> Verifier<'a, S> {
    pub fn new(trace: &'a Trace, stamper: S) -> Self {
        Self { trace, stamper, by_address: BTreeMap::new(), serial: 0 }
    }

    fn next_tag(&mut self) -> u64 {
        self.serial += 1;
        let mut hasher = DefaultHasher::new();
        self.serial.hash(&mut hasher);
        hasher.finish()
    }
}

impl<A: Allocator<Block: Memory>, S: Stamper<A::Block>> Observer<A> for Verifier<'_, S> {
    fn allocated(&mut self, _: &mut A, op: usize, block: &mut A::Block) -> Result<()> {
        let (start, end) = (block.address(), block.address() + block.size() as u64);
        if start == end {
            return Ok(());
        }
        if let Some((_, below)) = self.by_address.range(..end).next_back()
            && below.end > start
        {
            let place = self.trace.place(below.op);
            return Err(Error::Fault(format!("this block overlaps the live block of {place}")));
        }
        let tag = self.next_tag();
        self.by_address.insert(start, Live { end, tag, op });
        self.stamper.stamp(block, tag)
    }

    fn freeing(&mut self, _: &mut A, _: usize, block: &mut A::Block) -> Result<()> {
        if block.size() == 0 {
            return Ok(());
        }
        let live = self.by_address.remove(&block.address());
        let live = live.ok_or_else(|| Error::Fault("this block's address has changed".into()))?;
        self.stamper.check(block, live.tag, live.op)
    }

    fn finished(&mut self, _: &mut A) -> Result<()> {
        let Some(op) = self.stamper.first_damaged()? else { return Ok(()) };
        Err(Error::Fault(format!("{}: this block's contents changed", self.trace.locate(op))))
    }
}

#[cfg(test)]
pub mod tests {
    use std::path::Path;

    use indicatif::ProgressBar;

    use super::*;
    use crate::allocator::{Backend, Pooled, Settings, Usage};
    use crate::player::Player;

    type Block = <Pooled as Allocator>::Block;

    pub const SIZE: usize = (5 << 20) + 3;

    /// Flips one bit of the large block just before the verifier checks it.
    struct Vandal<V> {
        verifier: V,
        offset: Option<usize>,
    }

    impl<V: Observer<Pooled>> Observer<Pooled> for Vandal<V> {
        fn allocated(&mut self, pool: &mut Pooled, op: usize, block: &mut Block) -> Result<()> {
            self.verifier.allocated(pool, op, block)
        }

        fn freeing(&mut self, pool: &mut Pooled, op: usize, block: &mut Block) -> Result<()> {
            if let Some(offset) = self.offset.filter(|_| block.size() == SIZE) {
                let mut byte = [0];
                block.read(offset, &mut byte)?;
                block.write(offset, &[byte[0] ^ 1])?;
            }
            self.verifier.freeing(pool, op, block)
        }

        fn finished(&mut self, pool: &mut Pooled) -> Result<()> {
            self.verifier.finished(pool)
        }
    }

    /// Checks that `stamper` passes a sound pool and catches a flipped bit at each of `offsets`.
    pub fn catches_damage<S: Stamper<Block>>(
        backend: &Backend,
        stamper: impl Fn() -> S,
        offsets: &[usize],
    ) {
        let text = format!("a 0 3 0\na 1 {SIZE} 1\na 2 0 0\na 3 11 0\nf 0\nf 2");
        let trace = Trace::read(Path::new("t"), text.as_bytes()).unwrap();
        let play = |offset| {
            let pool = Pooled::new(backend, Settings::default(), trace.streams).unwrap();
            let mut vandal = Vandal { verifier: Verifier::new(&trace, stamper()), offset };
            Player::new(pool, &trace).pass(&mut vandal, &ProgressBar::hidden())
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
        catches_damage(&Backend::Host(1 << 30), BothEnds::default, &[0, 7, SIZE - 8, SIZE - 1]);
    }

    /// Places blocks 100 bytes apart whatever their size. Their contents are sound.
    struct Crowded(u64);

    impl Memory for (u64, Vec<u8>) {
        fn address(&self) -> u64 {
            self.0
        }

        fn size(&self) -> usize {
            self.1.len()
        }

        fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
            self.1[offset..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        }

        fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
            bytes.copy_from_slice(&self.1[offset..][..bytes.len()]);
            Ok(())
        }
    }

    impl Allocator for Crowded {
        type Block = (u64, Vec<u8>);

        fn alloc(&mut self, bytes: u64, _: u16) -> Result<Self::Block> {
            self.0 += 100;
            Ok((self.0, vec![0; bytes as usize]))
        }

        fn synchronize(&mut self) -> Result<()> {
            Ok(())
        }

        fn usage(&mut self) -> Result<Usage> {
            Ok(Usage::default())
        }
    }

    #[test]
    fn an_overlap_of_one_byte_is_caught() {
        let trace = Trace::read(Path::new("t"), &b"a 0 100 0\na 1 101 0\na 2 1 0"[..]).unwrap();
        let mut verifier = Verifier::new(&trace, BothEnds::default());
        let outcome = Player::new(Crowded(0), &trace).pass(&mut verifier, &ProgressBar::hidden());
        let message = outcome.unwrap_err().to_string();
        assert_eq!(message, "t:3: this block overlaps the live block of line 2");
    }
}
