//! The addresses that a pool has reserved.
//!
//! The driver frees a reservation only as a whole. So a part that is given up is kept as *spare*, and
//! handed out again, until all of its reservation is spare.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::backend::Address;
use super::owned::AddressRange;
use crate::span::Span;

/// Some or all of a reservation. Dropping the last part frees that.
pub(crate) struct Reserved {
    span: Span,
    range: Arc<AddressRange>,
}

impl Reserved {
    pub(super) fn is_whole(&self) -> bool {
        self.span == self.range.span
    }

    /// Keeps the first `len` bytes, and returns the rest.
    fn split_off(&mut self, len: usize) -> Option<Self> {
        let rest = Span::between(self.span.start + len, self.span.end());
        self.span.len -= rest.len;
        (rest.len > 0).then(|| Self { span: rest, range: Arc::clone(&self.range) })
    }
}

#[derive(Default)]
pub(crate) struct Addresses {
    in_use: BTreeMap<Address, Reserved>,
    spare: BTreeMap<Address, Reserved>,
    spare_by_len: BTreeSet<(usize, Address)>,
    total: usize,
}

impl Addresses {
    /// The bytes in use and spare.
    pub fn total(&self) -> usize {
        self.total
    }

    /// From `least` up to `most` spare bytes, if there are some. All three are whole granules.
    pub fn take_spare(&mut self, least: usize, most: usize, align: usize) -> Option<Span> {
        let &(_, start) = self.spare_by_len.range((least, 0)..).next()?;
        let mut part = start.is_multiple_of(align).then(|| self.remove_spare(start))??;
        part.split_off(most).into_iter().for_each(|rest| self.insert_spare(rest));
        Some(self.insert(part))
    }

    /// Keeps the first `len` bytes of the addresses at `start`. Nothing is mapped at the rest.
    pub fn truncate(&mut self, start: Address, len: usize) {
        if let Some(rest) = self.in_use.get_mut(&start).and_then(|it| it.split_off(len)) {
            self.total -= rest.span.len;
            self.add_spare(rest);
        }
    }

    /// Takes back a part that has nothing mapped, and joins it to its spare neighbours.
    pub fn add_spare(&mut self, mut part: Reserved) {
        let before = self.spare.range(..part.span.start).next_back();
        let neighbours = before.into_iter().chain(self.spare.get_key_value(&part.span.end()));
        let joins =
            |it: &Reserved| Arc::ptr_eq(&it.range, &part.range) && it.span.end() >= part.span.start;
        let starts: Vec<_> = neighbours.filter(|(_, it)| joins(it)).map(|(&at, _)| at).collect();
        for Reserved { span, .. } in starts.into_iter().filter_map(|at| self.remove_spare(at)) {
            part.span =
                Span { start: part.span.start.min(span.start), len: part.span.len + span.len };
        }
        if !part.is_whole() {
            self.insert_spare(part);
        }
    }

    pub(super) fn add(&mut self, range: AddressRange) -> Span {
        self.insert(Reserved { span: range.span, range: Arc::new(range) })
    }

    pub(super) fn remove(&mut self, start: Address) -> Option<Reserved> {
        self.in_use.remove(&start).inspect(|part| self.total -= part.span.len)
    }

    /// The reservation that an address in use lies in.
    pub(super) fn around(&self, address: Address) -> Option<&Arc<AddressRange>> {
        self.in_use.range(..=address).next_back().map(|(_, part)| &part.range)
    }

    fn insert(&mut self, part: Reserved) -> Span {
        let span = part.span;
        self.total += span.len;
        self.in_use.insert(span.start, part);
        span
    }

    fn insert_spare(&mut self, part: Reserved) {
        self.total += part.span.len;
        self.spare_by_len.insert((part.span.len, part.span.start));
        self.spare.insert(part.span.start, part);
    }

    fn remove_spare(&mut self, start: Address) -> Option<Reserved> {
        let part = self.spare.remove(&start)?;
        self.total -= part.span.len;
        self.spare_by_len.remove(&(part.span.len, start));
        Some(part)
    }
}
