//! A request for memory, checked.

use vmpool_lock::shard;

use crate::error::{Error, Result};
use crate::small::{Class, ListId, MAX_SMALL};
use crate::span::{MAX_LEN, UNIT, WIDE_UNIT, round_up};

/// A block's size and place, as asked for.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub bytes: usize,
    pub align: usize,
    /// It gets a chunk of its own.
    pub is_dedicated: bool,
    /// The host may wait for the GPU to get it.
    pub may_wait: bool,
}

impl Shape {
    /// Room for `len` values of `T`, aligned for them and to `align`.
    #[inline]
    pub fn of<T>(len: usize, align: usize) -> Result<Self> {
        match len.checked_mul(size_of::<T>()) {
            Some(bytes)
                if bytes <= isize::MAX as usize && align.is_power_of_two() && align < MAX_LEN =>
            {
                let align = align.max(align_of::<T>()).max(UNIT);
                Ok(Self { bytes, align, is_dedicated: false, may_wait: true })
            }
            _ => Err(bad_shape(len, size_of::<T>(), align)),
        }
    }

    #[inline]
    fn is_plain(self) -> bool {
        self.align <= WIDE_UNIT && !self.is_dedicated
    }

    #[inline]
    pub(super) fn is_small(self) -> bool {
        self.is_plain() && (1..=MAX_SMALL).contains(&self.bytes)
    }

    /// The class of a small block. Its size is a multiple of the alignment, as a slab's address is.
    #[inline]
    pub(super) fn class(self) -> Class {
        Class::of(round_up(self.bytes, self.align))
    }

    /// This thread's list for a small block.
    #[inline]
    pub(super) fn list(self) -> ListId {
        shard::settle();
        ListId { shard: shard::usual(), class: self.class() }
    }

    /// Whether any free range that is long enough will do.
    #[inline]
    pub(super) fn is_large(self) -> bool {
        self.is_plain() && (MAX_SMALL + 1..MAX_LEN).contains(&self.bytes)
    }
}

#[cold]
fn bad_shape(len: usize, size: usize, align: usize) -> Error {
    if align.is_power_of_two() && align < MAX_LEN {
        return Error::invalid(format_args!("{len} elements of {size} bytes fit no address space"));
    }
    Error::invalid(format_args!("alignment {align} is not a power of two below 2^47"))
}
