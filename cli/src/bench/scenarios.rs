//! Synthetic traces, each built to fragment an allocator in one way.

use clap::ValueEnum;

use crate::trace::{Builder, Trace};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Fill with equal blocks, free every other one, ask for all that was freed as one block
    Checkerboard,
    /// Fill with 256 KiB blocks, free them all, ask for the same bytes as one block
    SmallThenLarge,
    /// Blocks that grow with every round, and one small block left over from each
    Sawtooth,
    /// Rounds of mixed sizes, of which one block in eight outlives its round
    Survivors,
    /// Eight streams that each need all the memory in turn
    Streams,
}

impl Scenario {
    /// The scenario's traces, with about `size` bytes live at their peak.
    pub fn traces(self, size: u64) -> Vec<Trace> {
        match self {
            Self::Checkerboard => [100, 20, 4]
                .into_iter()
                .flat_map(|mib| [false, true].map(|used| checkerboard(size, mib, used)))
                .collect(),
            Self::SmallThenLarge => vec![small_then_large(size / 8)],
            Self::Sawtooth => vec![sawtooth(size)],
            Self::Survivors => vec![survivors(size)],
            Self::Streams => vec![streams(size)],
        }
    }
}

/// A board is used if one block of its whole size came and went first.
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
