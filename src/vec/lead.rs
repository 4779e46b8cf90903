//! How a vector knows what is coming.

#[derive(Clone, Copy)]
pub(super) enum Lead {
    /// From how it has been appended to since it began to grow by mapping.
    Watching { appends: u8 },
    /// From a call of `map_ahead`, in elements.
    Told(usize),
}

impl Lead {
    pub const NEW: Self = Self::Watching { appends: 0 };
}
