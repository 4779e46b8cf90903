//! An untimed pass that notes what the pictures show.

use indicatif::ProgressBar;
use vmpool::Extent;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::trace::{Op, Trace};

use crate::allocator::Allocator;
use crate::player::{Observer, Player};

/// About one for each pixel of a chart's width.
const STRETCHES: usize = 900;

/// The peak of live bytes in one stretch of operations.
#[derive(Clone, Copy)]
pub struct Sample {
    /// The operation after which the stretch has the most bytes live.
    op: usize,
    pub live: u64,
}

pub struct Recording {
    pub ops: usize,
    /// Equal stretches of the whole trace.
    pub samples: Vec<Sample>,
    /// What was held at each sample, up to any failure.
    pub held: Vec<u64>,
    /// The addresses at the peak of live bytes, or when memory ran out.
    pub layout: Vec<Extent>,
    pub ran_out: bool,
    peak_op: usize,
}

impl Recording {
    /// Plays `trace` through `allocator`, as far as it fits.
    pub fn take(allocator: impl Allocator, trace: &Trace, progress: &ProgressBar) -> Result<Self> {
        let (ops, samples) = (trace.ops.len(), live_samples(trace));
        let peak_op = samples.iter().find(|it| it.live == trace.peak_live).map_or(0, |it| it.op);
        let (held, layout) = Default::default();
        let mut this = Self { ops, samples, held, layout, ran_out: false, peak_op };
        let mut player = Player::new(allocator, trace, progress);
        match player.pass(&mut this) {
            Err(Error::OutOfMemory(_)) => {
                (this.layout, this.ran_out) = (player.allocator.layout(), true);
            }
            outcome => drop(outcome?),
        }
        Ok(this)
    }

    pub fn peak_held(&self) -> u64 {
        self.held.iter().copied().max().unwrap_or(0)
    }
}

impl<A: Allocator> Observer<A> for Recording {
    fn done(&mut self, allocator: &mut A, op: usize) -> Result<()> {
        if self.samples.get(self.held.len()).is_some_and(|sample| sample.op == op) {
            self.held.push(allocator.usage()?.held);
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
            None => samples.push(Sample { op, live }),
            Some(sample) if live > sample.live => *sample = Sample { op, live },
            Some(_) => {}
        }
    }
    samples
}
