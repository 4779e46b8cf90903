//! Moves free memory from one stream to another, always behind a fence.

use std::sync::Arc;

use super::{Effort, Heap};
use crate::error::Result;
use crate::placement::{Epoch, Owner, Span, Tag, Use};
use crate::streams::{Mark, RawStream, Timeline};

/// The stream behind an [`Owner`].
pub(super) struct Tenant {
    owner: Owner,
    timeline: Arc<Timeline>,
    /// Its free ranges stay its own even once they are safe for others.
    is_private: bool,
    /// It will take and free nothing more.
    has_left: bool,
}

impl Heap {
    pub fn add_tenant(&mut self, timeline: Arc<Timeline>, is_private: bool) -> Owner {
        let owner = self.ranges.add_owner();
        self.tenants.resize_with(self.tenants.len().max(owner.index() + 1), || None);
        self.tenants[owner.index()] = Some(Tenant { owner, timeline, is_private, has_left: false });
        owner
    }

    /// Lets others have the tenant's free ranges from now on.
    pub fn make_public(&mut self, owner: Owner) {
        if let Some(tenant) = &mut self.tenants[owner.index()] {
            tenant.is_private = false;
        }
    }

    /// Forgets a tenant once its work has passed.
    pub fn remove_tenant(&mut self, owner: Owner) {
        if let Some(tenant) = &mut self.tenants[owner.index()] {
            (tenant.is_private, tenant.has_left) = (false, true);
        }
    }

    /// Keeps all memory mapped until `mark` has passed, even if the heap is dropped.
    pub fn outlast(&mut self, mark: Mark) {
        self.guests.push(mark);
    }

    /// The tag for memory that `owner` frees now.
    pub fn now(&self, owner: Owner) -> Tag {
        Tag { owner, epoch: self.tenant(owner).map_or(0, |tenant| tenant.timeline.now()) }
    }

    /// The tenants whose free memory others may have.
    pub fn public_tenants(&self) -> Vec<Owner> {
        let tenants = self.tenants.iter().flatten();
        tenants.filter(|tenant| !tenant.is_private).map(|tenant| tenant.owner).collect()
    }

    /// Gives anyone the ranges of other tenants whose fences have passed. Never waits for work.
    pub fn collect(&mut self, asking: Owner) -> Result<()> {
        let others =
            self.tenants.iter().flatten().filter(|it| it.owner != asking && !it.is_private);
        let mut due = Vec::new();
        for tenant in others {
            if let Some(epoch) = self.due(tenant) {
                tenant.timeline.fence(epoch)?;
                due.push((tenant.owner, Arc::clone(&tenant.timeline)));
            }
        }
        for (owner, timeline) in due {
            self.publish(owner, timeline.poll_patiently()?);
        }
        Ok(())
    }

    /// Forgets the tenants that have left and whose work has passed.
    pub fn collect_leavers(&mut self) -> Result<()> {
        for owner in self.public_tenants() {
            if let Some(tenant) = self.tenant(owner).filter(|tenant| tenant.has_left) {
                self.publish(owner, tenant.timeline.poll()?);
            }
        }
        Ok(())
    }

    /// Gives `taker` the free ranges of `giver`, and makes its `stream` wait for them on the GPU.
    /// False if there were none to give.
    pub fn borrow(&mut self, taker: Owner, stream: &RawStream, giver: Owner) -> Result<bool> {
        let Some((tenant, newest)) = self.tenant(giver).zip(self.ranges.newest(giver)) else {
            return Ok(false);
        };
        if !tenant.timeline.hold_back(stream, newest)? {
            return Ok(false);
        }
        self.hand_over(giver, newest, self.now(taker));
        Ok(true)
    }

    /// Gives `heir`, which queues on the same stream, all that `owner` has free beyond `keep`
    /// bytes. The longest ranges stay.
    pub fn shed(&mut self, owner: Owner, mut keep: usize, heir: Owner) {
        for range in self.ranges.largest(owner).collect::<Vec<_>>() {
            let span = self.ranges.span(range);
            let surplus = Span::between(span.start + keep, span.end());
            keep = keep.saturating_sub(span.len);
            if surplus.len > 0 {
                let taken = self.ranges.take(range, surplus, Use::Block);
                self.ranges.free(taken, self.now(heir));
            }
        }
    }

    /// Blocks until every public tenant's free ranges are safe, and gives them to anyone.
    pub fn wait_for_tenants(&mut self) -> Result<()> {
        for owner in self.public_tenants() {
            let Some(tenant) = self.tenant(owner) else { continue };
            // One that left with nothing is not worth a wait, which might take the whole context.
            let due = self.ranges.newest(owner).and(self.due(tenant));
            tenant.timeline.wait(due.unwrap_or(0))?;
            self.publish(owner, tenant.timeline.poll()?);
        }
        Ok(())
    }

    /// Blocks until all work of every tenant has passed. False if some cannot be waited for.
    pub(super) fn wait_for_all_work(&self) -> Result<bool> {
        let ends = self.tenants.iter().flatten().map(|tenant| tenant.timeline.mark());
        ends.chain(self.guests.clone()).try_fold(true, |all, mark| Ok(mark.reach(true)? && all))
    }

    /// Joins anyone's ranges to the neighbours that `owner` has, and says whether there were any.
    ///
    /// Only a miss does this. If every free did, one busy stream would soon own all idle memory.
    pub(super) fn annex(&mut self, owner: Owner, effort: Effort) -> bool {
        let ranges = &self.ranges;
        if self.is_private(owner) || ranges.newest(Owner::ANYONE).is_none() {
            return false;
        }
        let is_ours =
            |&range: &_| ranges.usage(range).is_none() && ranges.tag(range).owner == owner;
        let is_anyones =
            |&range: &_| ranges.usage(range).is_none() && ranges.tag(range).owner == Owner::ANYONE;
        let some = |owner| ranges.largest(owner).take(effort.patience());
        let beside = |range| ranges.neighbours(range).into_iter().flatten();
        let mut bordering: Vec<_> = (some(Owner::ANYONE))
            .filter(|&range| beside(range).any(|it| is_ours(&it)))
            .chain(some(owner).flat_map(beside).filter(is_anyones))
            .collect();
        bordering.sort_unstable_by_key(|&range| ranges.span(range).start);
        bordering.dedup();
        for &range in &bordering {
            self.ranges.retag(range, Tag { owner, epoch: 0 });
        }
        !bordering.is_empty()
    }

    /// About how much other streams have freed that their queued work still holds.
    pub(super) fn in_flight(&self, asking: Owner) -> usize {
        let others = self.public_tenants().into_iter().filter(|&other| other != asking);
        let ranges = others.flat_map(|it| self.ranges.largest(it).take(Effort::Normal.patience()));
        ranges.map(|range| self.ranges.span(range).len).sum()
    }

    pub(super) fn is_private(&self, owner: Owner) -> bool {
        self.tenant(owner).is_some_and(|tenant| tenant.is_private)
    }

    /// Whether `mark` is a point in the owner's own work.
    pub(super) fn is_own(&self, owner: Owner, mark: &Mark) -> bool {
        self.tenant(owner).is_some_and(|tenant| Arc::ptr_eq(&tenant.timeline, &mark.timeline))
    }

    pub(super) fn has_left(&self, owner: Owner) -> bool {
        self.tenant(owner).is_some_and(|tenant| tenant.has_left)
    }

    pub(super) fn mark(&self, tag: Tag) -> Option<Mark> {
        let timeline = Arc::clone(&self.tenant(tag.owner)?.timeline);
        Some(Mark { timeline, epoch: tag.epoch })
    }

    /// The tag for memory that `owner` gave up at `mark`. That owner may be long gone.
    pub(super) fn tag_at(&self, owner: Owner, mark: &Mark) -> Tag {
        if self.is_own(owner, mark) { Tag { owner, epoch: mark.epoch } } else { Tag::ANYONE }
    }

    pub(super) fn has_passed(&self, tag: Tag) -> Result<bool> {
        self.tenant(tag.owner).map_or(Ok(true), |tenant| tenant.timeline.has_passed(tag.epoch))
    }

    fn tenant(&self, owner: Owner) -> Option<&Tenant> {
        self.tenants.get(owner.index())?.as_ref()
    }

    /// The epoch that must pass before all that the tenant has freed, or the tenant itself, can go.
    fn due(&self, tenant: &Tenant) -> Option<Epoch> {
        if tenant.has_left { Some(tenant.timeline.now()) } else { self.ranges.newest(tenant.owner) }
    }

    /// Gives anyone what `owner` freed up to the epoch that has `passed`.
    fn publish(&mut self, owner: Owner, passed: Epoch) {
        self.hand_over(owner, passed, Tag::ANYONE);
        if self.tenant(owner).is_some_and(|it| it.has_left && it.timeline.now() <= passed) {
            self.tenants[owner.index()] = None;
            self.ranges.remove_owner(owner);
        }
    }

    fn hand_over(&mut self, from: Owner, up_to: Epoch, to: Tag) {
        let due = self.ranges.largest(from).filter(|&range| self.ranges.tag(range).epoch <= up_to);
        for range in due.collect::<Vec<_>>() {
            self.ranges.retag(range, to);
        }
    }
}
