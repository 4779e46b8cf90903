//! Who may use a free range, and from when.

/// Counts the fences of one stream. Epoch 0 lies before any work.
pub type Epoch = u64;

/// Who may use a free range without waiting: a stream, or one of the constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner(pub(super) u32);

impl Owner {
    /// Addresses with no memory behind them.
    pub const VACANT: Self = Self(0);
    /// Memory that no queued work can touch.
    pub const ANYONE: Self = Self(1);
    /// New memory that is kept for slabs.
    pub const SLABS: Self = Self(2);

    pub fn is_stream(self) -> bool {
        self.0 > Self::SLABS.0
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a range gets when it is freed: its owner, and the epoch of that owner which must pass before
/// anyone else may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub owner: Owner,
    pub epoch: Epoch,
}

impl Stamp {
    pub const VACANT: Self = Self { owner: Owner::VACANT, epoch: 0 };
    pub const ANYONE: Self = Self { owner: Owner::ANYONE, epoch: 0 };
}
