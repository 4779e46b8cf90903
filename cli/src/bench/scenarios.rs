//! Synthetic traces, each built to fragment an allocator in one way.

use clap::ValueEnum;
use vmpool_cli::trace::{Builder, Trace};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const CHURN_BLOCKS: usize = 20_000;
const SHORT_CHURN_BLOCKS: usize = 2_000;

/// A trace to measure.
pub struct Case {
    pub trace: Trace,
    /// The start of a trace that is slow to play, which stands in for it under tight limits.
    pub start: Option<Trace>,
}

impl From<Trace> for Case {
    fn from(trace: Trace) -> Self {
        Self { trace, start: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Fill with blocks of 100, 20 or 4 MiB, free every other one, ask for all that was freed as
    /// one block. A "used" board first allocates and frees its whole size
    Checkerboard,
    /// Fill an eighth of the size with 256 KiB blocks, free them, ask for as much in one block
    SmallThenLarge,
    /// 32 rounds of four blocks that grow with every round, and a 2 MiB block left over from each
    Sawtooth,
    /// Six rounds of mixed and growing sizes, of which one block in eight outlives its round
    Survivors,
    /// Eight streams that each need all the memory in turn
    Streams,
    /// A large block comes and goes, 24 MiB blocks take its place, half go, the large one returns
    Comb,
    /// A server's requests: 20,000 blocks of 1 MiB to an eighth of the size, spread evenly by
    /// logarithm. Random blocks go to make room for each
    Churn,
}

impl Scenario {
    /// The scenario's traces, with about `size` bytes live at their peak.
    pub fn cases(self, size: u64, quick: bool) -> Vec<Case> {
        match self {
            Self::Checkerboard => [100, 20, 4]
                .into_iter()
                .flat_map(|mib| [false, true].map(|used| checkerboard(size, mib, used).into()))
                .collect(),
            Self::SmallThenLarge => vec![small_then_large(size / 8).into()],
            Self::Sawtooth => vec![sawtooth(size).into()],
            Self::Survivors => vec![survivors(size).into()],
            Self::Streams => vec![streams(size).into()],
            Self::Comb => vec![comb(size).into()],
            Self::Churn if quick => vec![churn(size, SHORT_CHURN_BLOCKS).into()],
            Self::Churn => vec![Case {
                trace: churn(size, CHURN_BLOCKS),
                start: Some(churn(size, SHORT_CHURN_BLOCKS)),
            }],
        }
    }
}

/// In a "used" checkerboard, one block of the whole size is allocated and freed first.
fn checkerboard(size: u64, mib: u64, used: bool) -> Trace {
    let mut script = Script::default();
    let count = size / (mib * MIB);
    if used {
        let whole = script.alloc(count * mib * MIB, 0);
        script.free([whole]);
    }
    let blocks = script.fill(count, mib * MIB, 0);
    script.free(blocks.into_iter().step_by(2));
    script.alloc(count.div_ceil(2) * mib * MIB, 0);
    script.finish(format!("checkerboard {mib} MiB, {}", if used { "used" } else { "new" }))
}

fn small_then_large(size: u64) -> Trace {
    let mut script = Script::default();
    let blocks = script.fill(size / (256 * KIB), 256 * KIB, 0);
    script.free(blocks);
    script.alloc(size, 0);
    script.finish("small, then large")
}

fn sawtooth(size: u64) -> Trace {
    let mut script = Script::default();
    for round in 17..=48 {
        let blocks = script.fill(4, size / 4 * round / 48, 0);
        script.alloc(2 * MIB, 0);
        script.free(blocks);
    }
    script.finish("rising sawtooth")
}

fn survivors(size: u64) -> Trace {
    let mut script = Script::default();
    let mut kept = 0;
    for round in 1..=6 {
        let (mut passing, mut live) = (Vec::new(), kept);
        for index in 0.. {
            // A stride coprime to 23 visits sizes of 1 to 23 units in a scattered order.
            let bytes = (index * 10 % 23 + 1) * round * (size / 8000);
            live += bytes;
            if live > size / 24 * (18 + round) {
                break;
            }
            let block = script.alloc(bytes, 0);
            if index % 8 == 0 { kept += bytes } else { passing.push(block) }
        }
        script.free(passing);
    }
    script.finish("scattered survivors")
}

fn streams(size: u64) -> Trace {
    let mut script = Script::default();
    for turn in 0..16 {
        let blocks = script.fill(32, size / 32, turn % 8);
        script.free(blocks);
    }
    script.finish("streams take turns")
}

fn comb(size: u64) -> Trace {
    let mut script = Script::default();
    let (large, tooth) = (size / 3 * 2, 24 * MIB);
    let first = script.alloc(large, 0);
    script.free([first]);
    let teeth = script.fill(large / tooth, tooth, 0);
    script.free(teeth.into_iter().step_by(2));
    script.alloc(large, 0);
    script.finish("comb")
}

/// Sizes are spread evenly by logarithm from 1 MiB to an eighth of `size`. Random blocks go to
/// make room for each new one.
fn churn(size: u64, blocks: usize) -> Trace {
    let (mut script, mut random) = (Script::default(), fastrand::Rng::with_seed(1));
    let (mut live, mut room) = (Vec::new(), size);
    let spread = (size / 8) as f64 / MIB as f64;
    for _ in 0..blocks {
        let bytes = (MIB as f64 * spread.powf(random.f64())) as u64;
        while room < bytes {
            let (block, freed) = live.swap_remove(random.usize(..live.len()));
            script.free([block]);
            room += freed;
        }
        live.push((script.alloc(bytes, 0), bytes));
        room -= bytes;
    }
    script.finish("churn")
}

/// Writes a trace in which a block's id is the number of its line.
#[derive(Default)]
struct Script(Builder);

impl Script {
    fn next_line(&mut self) -> u64 {
        let line = self.0.ops() + 1;
        self.0.set_line(line);
        line
    }

    fn alloc(&mut self, bytes: u64, stream: u64) -> u64 {
        let id = self.next_line();
        self.0.alloc(id, bytes, stream).expect("a scenario is within a trace's limits");
        id
    }

    fn fill(&mut self, count: u64, bytes: u64, stream: u64) -> Vec<u64> {
        (0..count).map(|_| self.alloc(bytes, stream)).collect()
    }

    fn free(&mut self, blocks: impl IntoIterator<Item = u64>) {
        for id in blocks {
            self.next_line();
            self.0.free(id).expect("a scenario frees only live blocks");
        }
    }

    fn finish(self, name: impl Into<String>) -> Trace {
        Trace { name: name.into(), ..self.0.finish() }
    }
}
