//! How a vector knows what is coming.

#[derive(Clone, Copy)]
pub(super) enum Lead {
    /// It has never been extended, so its capacity may be all that it will need.
    Sized,
    /// From how it has been appended to since its first extension.
    Watching { appends: u8 },
    /// From a call of `map_ahead`, in elements.
    Told(usize),
}

impl Lead {
    pub fn note_extension(&mut self) {
        if let Self::Sized = self {
            *self = Self::Watching { appends: 0 };
        }
    }
}
