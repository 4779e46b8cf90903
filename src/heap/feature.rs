//! The seam between the heap and the features that are built on it.
//!
//! A feature keeps its state here, under the heap's lock, and the heap calls it back through
//! [`Feature`]. To add one, give it a [`FeatureId`] and implement the trait in its own folder. `H` is
//! always the heap. Naming it here would form a circle, as the heap contains the features.

use std::any::Any;
use std::cell::OnceCell;

use super::guard::Guard;
use crate::driver::TagId;
use crate::error::Result;
use crate::placement::Owner;
use crate::span::Span;
use crate::stream::Timeout;

/// The features, in the order in which they are asked to give memory back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FeatureId {
    Vectors,
    Overflow,
    Exports,
    Imports,
    Libraries,
    /// Keep this one last.
    Tags,
}

const FEATURES: usize = FeatureId::Tags as usize + 1;

/// A feature's own name for one of its blocks.
pub(crate) type Key = u32;

/// What a feature is asked to give back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reclaim {
    /// Freed memory that nothing can reuse, and that only waits to be released.
    Garbage,
    /// Enough for a request of this size, if the pool would otherwise hold too much.
    Bytes(usize),
    All,
}

/// How a feature's memory differs from what the free lists say.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// Off the free lists, but not in use: the feature gives it back when asked.
    pub spare: usize,
    /// In use, but in no range, since it is host memory.
    pub on_host: usize,
}

/// What a block has in common with other blocks. It counts as live once, and not with the block.
#[derive(Clone, Copy, Default)]
pub(crate) struct SharedPart {
    pub bytes: usize,
    /// The offset from which the block shares nothing.
    pub end: usize,
}

/// A feature's state, which is made when it is first asked for, and the calls that the heap makes.
pub(crate) trait Feature<H>: Default + Send + 'static {
    const ID: FeatureId;

    /// Frees one of its blocks, in the order of `owner`'s stream.
    fn free(_heap: &mut H, _owner: Owner, _block: Key) {}

    /// Gives memory back to the free lists, waiting for fences no longer than `timeout`.
    fn reclaim(_heap: &mut Guard<'_, H>, _what: Reclaim, _timeout: Timeout) -> Result<()> {
        Ok(())
    }

    /// Whether it has any [garbage](Reclaim::Garbage). This is asked often, and must be quick.
    fn has_garbage(_heap: &H) -> bool {
        false
    }

    fn usage(_heap: &H) -> Usage {
        Usage::default()
    }

    fn shared_part(_heap: &mut H, _block: Key) -> SharedPart {
        SharedPart::default()
    }

    /// Where it has mapped the chunks that it has taken off the free lists, with their tags.
    fn mapped(_heap: &H) -> Vec<(Span, TagId)> {
        Vec::new()
    }
}

/// A [`Feature`]'s functions. A trait object would keep the heap borrowed while they run.
pub(super) struct Hooks<H> {
    pub free: fn(&mut H, Owner, Key),
    pub reclaim: fn(&mut Guard<'_, H>, Reclaim, Timeout) -> Result<()>,
    pub has_garbage: fn(&H) -> bool,
    pub usage: fn(&H) -> Usage,
    pub shared_part: fn(&mut H, Key) -> SharedPart,
    pub mapped: fn(&H) -> Vec<(Span, TagId)>,
}

struct Slot<H: 'static> {
    state: Box<dyn Any + Send>,
    hooks: &'static Hooks<H>,
}

pub(crate) struct Features<H: 'static>([OnceCell<Slot<H>>; FEATURES]);

const ONE_TYPE: &str = "each feature has one type";

impl<H> Features<H> {
    pub fn new() -> Self {
        Self(Default::default())
    }

    pub fn get<F: Feature<H>>(&self) -> &F {
        let make = || Slot {
            state: Box::new(F::default()),
            hooks: &Hooks {
                free: F::free,
                reclaim: F::reclaim,
                has_garbage: F::has_garbage,
                usage: F::usage,
                shared_part: F::shared_part,
                mapped: F::mapped,
            },
        };
        self.0[F::ID as usize].get_or_init(make).state.downcast_ref().expect(ONE_TYPE)
    }

    pub fn get_mut<F: Feature<H>>(&mut self) -> &mut F {
        self.get::<F>();
        self.0[F::ID as usize].get_mut().and_then(|it| it.state.downcast_mut()).expect(ONE_TYPE)
    }

    pub(super) fn hooks(&self, feature: FeatureId) -> &'static Hooks<H> {
        self.0[feature as usize].get().expect("a feature has made its state before any block").hooks
    }

    /// Those of every feature that is in use.
    pub(super) fn all_hooks(&self) -> impl Iterator<Item = &'static Hooks<H>> + use<H> {
        self.0.each_ref().map(|slot| slot.get().map(|it| it.hooks)).into_iter().flatten()
    }
}
