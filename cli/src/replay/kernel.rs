//! Stamps every granule of a block on the GPU, with one queued kernel for each block.
//!
//! The host never waits for these kernels, so memory that is reused or unmapped too early shows.

use std::ffi::c_void;
use std::ptr;

use vmpool_cli::error::{Error, Result};
use vmpool_sys::{CU_STREAM_LEGACY, CUfunction, CUstream};

use super::verify::{Block, STAMP, Stamper};
use crate::card::{Allocation, Card, cu};

const PTX: &str = concat!(include_str!("stamp.ptx"), "\0");
const GROUP: u32 = 128;

pub struct EveryGranule {
    card: Card,
    kernel: CUfunction,
    granule: usize,
    /// One `u64` on the card: the lowest operation whose check failed, or all ones.
    report: Allocation,
}

/// A block's address, size and stream.
type Target = (u64, usize, CUstream);

fn target(block: &Block) -> Target {
    (block.address(), block.len(), block.stream().as_raw())
}

impl EveryGranule {
    pub fn new(card: Card, granule: usize) -> Result<Self> {
        let driver = card.driver;
        let (mut module, mut kernel) = Default::default();
        // SAFETY: both strings end in a NUL, and the other pointers are to handles.
        unsafe {
            cu!(driver, cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            cu!(driver, cuModuleGetFunction(&mut kernel, module, c"stamp".as_ptr()))?;
        }
        let mut this = Self { card, kernel, granule, report: card.allocate(8)? };
        this.prove_that_a_check_can_fail()?;
        this.clear_report()?;
        Ok(this)
    }

    fn prove_that_a_check_can_fail(&mut self) -> Result<()> {
        let scratch = self.card.allocate(STAMP as u64)?;
        let target = (scratch.address, STAMP, CU_STREAM_LEGACY);
        let (right, wrong) = (1 << 56, 2 << 56);
        self.clear_report()?;
        self.launch(target, right, 0, 0)?;
        self.launch(target, right, self.report.address, 0)?;
        self.launch(target, wrong, self.report.address, 1)?;
        match self.first_damaged()? {
            Some(1) => Ok(()),
            _ => Err(Error::Fault("the kernel that checks stamps does not work here".into())),
        }
    }

    fn clear_report(&self) -> Result<()> {
        let (driver, report) = (self.card.driver, self.report.address);
        // SAFETY: the report has the 8 bytes that are set.
        unsafe { cu!(driver, cuMemsetD8Async(report, 0xff, 8, CU_STREAM_LEGACY)) }?;
        self.card.synchronize()
    }

    fn launch(&self, target: Target, tag: u64, report: u64, op: usize) -> Result<()> {
        let (address, size, stream) = target;
        let threads = (size.div_ceil(self.granule) + 1) * STAMP;
        let groups = threads.div_ceil(GROUP as usize) as u32;
        let mut values = [address, size as u64, tag, self.granule as u64, report, op as u64];
        let mut pointers = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
        let (kernel, none) = (self.kernel, ptr::null_mut());
        let (driver, arguments) = (self.card.driver, pointers.as_mut_ptr());
        // SAFETY: the kernel takes these six `u64`s and stays inside the block and the report.
        // It runs on the block's own stream, so before the block's free.
        unsafe {
            cu!(
                driver,
                cuLaunchKernel(kernel, groups, 1, 1, GROUP, 1, 1, 0, stream, arguments, none)
            )
        }
    }
}

impl Stamper for EveryGranule {
    fn stamp(&mut self, block: &mut Block, tag: u64) -> Result<()> {
        self.launch(target(block), tag, 0, 0)
    }

    fn check(&mut self, block: &Block, tag: u64, op: usize) -> Result<()> {
        self.launch(target(block), tag, self.report.address, op)
    }

    fn first_damaged(&mut self) -> Result<Option<usize>> {
        let mut op = u64::MAX;
        let (to, from) = ((&raw mut op).cast(), self.report.address);
        // SAFETY: both ends have 8 bytes, and a copy to pageable memory is done when it returns.
        unsafe { cu!(self.card.driver, cuMemcpyDtoHAsync(to, from, 8, CU_STREAM_LEGACY)) }?;
        Ok((op != u64::MAX).then_some(op as usize))
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_flipped_bit_in_any_granule_is_caught() {
    use super::verify::tests::{SIZE, catches_damage};

    let (card, granule) = (Card::open().unwrap(), 2 << 20);
    let stamper = || EveryGranule::new(card, granule).unwrap();
    let offsets = [0, granule, 2 * granule + 7, SIZE - 1];
    catches_damage(&crate::allocator::Backend::cuda(card).unwrap(), stamper, &offsets);
}
