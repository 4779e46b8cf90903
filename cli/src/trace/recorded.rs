//! What a file of PyTorch's says besides its operations, and how large a saving that supports.

use serde::Serialize;

/// It serializes as a report's keys.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Torch {
    /// The device that the operations are from. Every file of PyTorch's has one.
    #[serde(rename = "trace_device")]
    pub device: Option<u64>,
    /// The most that PyTorch had from the driver, if the file tells.
    #[serde(rename = "torch_peak_reserved_bytes")]
    pub peak_reserved: Option<u64>,
    /// What the file does not show.
    #[serde(rename = "torch_gaps")]
    pub gaps: Vec<Gap>,
    /// The allocator that was in use, if the file tells.
    #[serde(rename = "torch_allocator")]
    pub recorder: Option<Recorder>,
    /// What PyTorch had when the recording began. Earlier work may have needed all of it.
    #[serde(skip)]
    pub reserved_before: u64,
    /// What may have been live beside the trace's blocks, since the file lacks their allocations.
    #[serde(skip)]
    pub unseen: u64,
    /// How many operations came before each time that PyTorch gave memory back.
    #[serde(skip)]
    pub releases: Vec<usize>,
    /// The last request that PyTorch had no memory for. It is not among the operations.
    #[serde(skip)]
    pub refusal: Option<Refusal>,
}

/// The allocator that a snapshot was taken of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Recorder {
    /// PyTorch's own, with segments of fixed size.
    Default,
    /// PyTorch's own, with `expandable_segments:True`.
    ExpandableSegments,
    /// vmpool's shim.
    Vmpool,
}

/// A reason why PyTorch's reserve may be for more than the operations show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Gap {
    /// There are only the blocks of one moment.
    NoHistory,
    /// PyTorch had memory before the first event.
    LateStart,
    /// The segments of graph pools and `MemPool`s stand in the trace as blocks.
    PrivatePools,
    /// A profile has CUDA graphs, and does not say which memory they keep.
    HiddenGraphs,
    /// Some allocations or frees are missing.
    LostEvents,
    /// The file does not say what PyTorch's own allocator reserved.
    NoReserve,
    /// Nothing was allocated after the last refusal, so the program's peak is unknown.
    Stopped,
}

/// A request that ended in an out-of-memory error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Refusal {
    /// Its number in the file.
    pub event: u64,
    /// How many operations came before it.
    #[serde(skip)]
    pub after_ops: usize,
    /// The stream's index, if an earlier operation used it.
    #[serde(skip)]
    pub stream: Option<u16>,
    /// What was asked for.
    pub requested_bytes: u64,
    /// What PyTorch had at that moment.
    pub reserved_bytes: u64,
    /// What the card had left, if the file tells.
    pub card_free_bytes: Option<u64>,
}

impl Torch {
    /// `, from device 1`, or nothing.
    pub fn source(&self) -> String {
        self.device.map(|device| format!(", from device {device}")).unwrap_or_default()
    }

    /// Whether the file has any of these gaps.
    pub fn has(&self, gaps: &[Gap]) -> bool {
        gaps.iter().any(|gap| self.gaps.contains(gap))
    }

    /// Whether a replay of the operations stands for what the program needed.
    pub fn is_comparable(&self) -> bool {
        !self.has(&[Gap::NoHistory, Gap::HiddenGraphs, Gap::NoReserve])
    }

    /// The certain part of what an allocator saves if it replays the operations in `held` bytes.
    /// A loss is negative. `None` if the file supports no claim.
    pub fn saving(&self, held: u64) -> Option<i128> {
        let is_whole = self.is_comparable() && !self.has(&[Gap::Stopped]);
        let reserved = self.peak_reserved.filter(|_| is_whole)?;
        let most = held.saturating_add(self.unseen).max(self.reserved_before);
        match held >= reserved {
            true => Some(i128::from(reserved) - i128::from(held)),
            false => (most < reserved).then(|| i128::from(reserved - most)),
        }
    }

    /// PyTorch's peak over `peak_live`, unless part of it may be for what the file does not show.
    pub fn over_live(&self, peak_live: u64) -> Option<f64> {
        let reserved = self.peak_reserved?;
        (self.saving(peak_live)? == i128::from(reserved) - i128::from(peak_live))
            .then(|| reserved as f64 / peak_live.max(1) as f64)
    }
}
