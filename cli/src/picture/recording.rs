//! An untimed pass that notes what the pictures show.

use indicatif::ProgressBar;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::trace::{Op, Trace};

use crate::allocator::{Allocator, Span};
use crate::player::{Observer, Player};

/// About one for each pixel of a chart's width.
const STRETCHES: usize = 900;

/// Memory at the peak of one stretch of operations.
#[derive(Clone, Copy)]
pub struct Sample {
    /// The operation after which the stretch has the most bytes live.
    op: usize,
    pub live: u64,
    pub held: u64,
}

pub struct Recording {
    pub ops: usize,
    /// Equal stretches of the whole trace. After a failure only the first `taken` have `held`.
    pub samples: Vec<Sample>,
    pub taken: usize,
    /// The addresses at the peak of live bytes, or when memory ran out.
    pub layout: Vec<Span>,
    pub ran_out: bool,
    peak_op: usize,
}

impl Recording {
    /// Plays `trace` through `allocator`, as far as it fits.
    pub fn take(allocator: impl Allocator, trace: &Trace, progress: &ProgressBar) -> Result<Self> {
        let (ops, samples, peak_op) = (trace.ops.len(), live_samples(trace), trace.peak_op);
        let mut this = Self { ops, samples, taken: 0, layout: Vec::new(), ran_out: false, peak_op };
        let mut player = Player::new(allocator, trace);
        match player.pass(&mut this, progress) {
            Err(Error::OutOfMemory(_)) => {
                (this.layout, this.ran_out) = (player.allocator.layout(), true);
            }
            outcome => drop(outcome?),
        }
        Ok(this)
    }

    pub fn peak_held(&self) -> u64 {
        self.samples.iter().map(|sample| sample.held).max().unwrap_or(0)
    }
}

impl<A: Allocator> Observer<A> for Recording {
    fn done(&mut self, allocator: &mut A, op: usize) -> Result<()> {
        if let Some(sample) = self.samples.get_mut(self.taken).filter(|sample| sample.op == op) {
            sample.held = allocator.usage()?.held;
            self.taken += 1;
        }
        if op == self.peak_op {
            self.layout = allocator.layout();
        }
        Ok(())
    }
}

fn live_samples(trace: &Trace) -> Vec<Sample> {
    let (mut sizes, mut live) = (vec![0; trace.slots], 0);
    let mut samples: Vec<Sample> = Vec::new();
    let stretch = trace.ops.len().div_ceil(STRETCHES);
    for (op, step) in trace.ops.iter().enumerate() {
        match *step {
            Op::Alloc { slot, bytes, .. } => (sizes[slot as usize], live) = (bytes, live + bytes),
            Op::Use { .. } | Op::Trim => {}
            Op::Free { slot } => live -= sizes[slot as usize],
        }
        match samples.get_mut(op / stretch) {
            None => samples.push(Sample { op, live, held: 0 }),
            Some(sample) if live > sample.live => (sample.op, sample.live) = (op, live),
            Some(_) => {}
        }
    }
    samples
}
