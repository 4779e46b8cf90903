//! Everything behind the heap's lock.

use std::sync::Arc;

use super::budget::Budget;
use super::deferred::Deferred;
use super::feature::{Features, SharedPart, Usage};
use super::guard::Guard;
use super::last_work::LastWork;
use super::origin::Origin;
use super::settings::Settings;
use crate::driver::{Device, PageTable, TagId};
use crate::error::Result;
use crate::placement::{AddressSpace, Policy, Use};
use crate::span::Span;
use crate::stream::Streams;
use crate::tuning::TOP_SHARE;

pub(crate) type HeapGuard<'a> = Guard<'a, Heap>;

pub(crate) struct Heap {
    pub space: AddressSpace,
    pub policy: Policy,
    pub streams: Streams,
    pub deferred: Deferred,
    pub budget: Budget,
    pub pages: PageTable,
    pub features: Features<Self>,
    /// How many threads have let the lock go in the middle of a change.
    pub jobs: usize,
    /// How many of those only wait for the GPU.
    pub waits: usize,
    /// How many requests are looking for memory.
    pub requests: usize,
    pub settings: Settings,
    pub device: Arc<Device>,
}

impl Heap {
    pub fn new(device: &Arc<Device>, settings: Settings) -> Result<Self> {
        let budget = Budget::new(device, settings)?;
        // The whole-chunk rule is off if compaction can cut a shared chunk later, and in a pool that
        // cannot remap, which has no use for whole free chunks.
        let keeps_chunks_whole = settings.can_remap() && !settings.may_compact;
        Ok(Self {
            space: AddressSpace::new(
                settings.granule,
                budget.capacity() / TOP_SHARE,
                keeps_chunks_whole,
            ),
            policy: Policy::new(settings.max_chunk, settings.can_remap()),
            streams: Streams::default(),
            deferred: Deferred::default(),
            budget,
            pages: PageTable::new(device),
            features: Features::new(),
            jobs: 0,
            waits: 0,
            requests: 0,
            settings,
            device: Arc::clone(device),
        })
    }

    /// Bytes in blocks, slabs and vectors, less what features could give back.
    pub fn in_use(&self) -> usize {
        let Usage { spare, on_host } = self.usage();
        self.space.ranges.taken().0 + on_host - spare
    }

    /// At least this much is live on the card.
    pub fn surely_on_card(&self) -> usize {
        self.streams.live().saturating_sub(self.usage().on_host + self.device.sleeping())
    }

    /// The sum for all features.
    pub fn usage(&self) -> Usage {
        let each = self.features.all_hooks().map(|hooks| (hooks.usage)(self));
        each.fold(Usage::default(), |sum, it| Usage {
            spare: sum.spare + it.spare,
            on_host: sum.on_host + it.on_host,
        })
    }

    /// Whether a feature has freed memory that only waits to be released.
    pub fn has_garbage(&self) -> bool {
        self.features.all_hooks().any(|hooks| (hooks.has_garbage)(self))
    }

    /// Addresses that cover every chunk on the card, with its tag. Unlike a window's, they last as
    /// long as the chunk does.
    pub fn lasting_addresses(&self) -> Vec<(Span, TagId)> {
        let ranges = &self.space.ranges;
        let listed = ranges.all().into_iter().filter(|&it| ranges.usage(it) != Some(Use::Vector));
        let tag = |owner| self.streams.get(owner).and_then(|it| it.tag.as_ref()).map(|it| it.id);
        let listed = listed.map(|it| (ranges.span(it), tag(it.owner).unwrap_or(TagId::NONE)));
        listed.chain(self.features.all_hooks().flat_map(|hooks| (hooks.mapped)(self))).collect()
    }

    pub fn shared_part(&mut self, block: Origin) -> SharedPart {
        match block {
            Origin::Feature(feature, key) => (self.features.hooks(feature).shared_part)(self, key),
            _ => SharedPart::default(),
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // The streams that deferred frees wait for count too, as they may belong to other pools.
        let own = self.streams.iter().map(|it| it.timeline.mark());
        let (device, marks) =
            (Arc::clone(&self.device), own.chain(self.deferred.marks()).collect());
        let pages = std::mem::replace(&mut self.pages, PageTable::new(&device));
        LastWork { device, marks, is_on_any_stream: false }.then_drop(pages);
    }
}
