//! Which stream grows in which region of addresses.
//!
//! Streams that keep their memory apart each grow in a region of their own. At one top they would
//! cut into each other, and an iteration would land differently when it repeats.

use crate::placement::stamp::Owner;
use crate::span::Span;
use crate::tuning::MAX_REGIONS;

/// Oldest first, and anyone's until a stream claims it.
#[derive(Default)]
pub struct Regions(Vec<(Span, Owner)>);

impl Regions {
    pub fn add(&mut self, span: Span) {
        self.0.push((span, Owner::ANYONE));
    }

    pub fn remove(&mut self, span: Span) {
        self.0.retain(|it| it.0 != span);
    }

    /// Gives `owner` a region if it has none and one is unclaimed. Says whether it has one.
    pub fn claim(&mut self, owner: Owner) -> bool {
        let place = self.place_of(owner).or(self.place_of(Owner::ANYONE));
        place.inspect(|&place| self.0[place].1 = owner).is_some()
    }

    pub fn leave(&mut self, owner: Owner) {
        self.place_of(owner).inspect(|&place| self.0[place].1 = Owner::ANYONE);
    }

    /// Whether `owner` has no region, and could have one.
    pub fn could_separate(&self, owner: Owner) -> bool {
        self.place_of(owner).is_none() && self.0.len() < MAX_REGIONS
    }

    /// Whose region an owner without one grows in.
    pub fn first_owner(&self) -> Owner {
        self.0.first().map_or(Owner::ANYONE, |it| it.1)
    }

    /// Where `owner` grows.
    pub fn of(&self, owner: Owner) -> Option<Span> {
        Some(self.0.get(self.place_of(owner).unwrap_or(0))?.0)
    }

    fn place_of(&self, owner: Owner) -> Option<usize> {
        self.0.iter().position(|it| it.1 == owner)
    }
}
