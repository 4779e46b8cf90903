//! A task graph's lower bound: the heaviest set of buffers of which no two may share bytes.
//!
//! By the weighted form of Dilworth's theorem, that is what remains of the sizes once as many bytes
//! as possible are inherited from earlier buffers. Finding those is a maximum flow.

use std::collections::{BTreeMap, VecDeque};

use fixedbitset::FixedBitSet;

use super::deadline::Deadline;

/// `earlier[b]` holds the buffers that are done before `b` is used. `None` if the time runs out.
pub(super) fn heaviest(sizes: &[u64], earlier: &[FixedBitSet], deadline: Deadline) -> Option<u64> {
    let mut flow = Flow {
        earlier,
        unclaimed: sizes.to_vec(),
        heirs: vec![BTreeMap::new(); sizes.len()],
        exhausted: FixedBitSet::with_capacity(sizes.len()),
        donor_reached_from: vec![0; sizes.len()],
        heir_reached_from: vec![0; sizes.len()],
    };
    // Buffers with the least choice go first, so that few claims have to be moved.
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    order.sort_by_cached_key(|&buffer| earlier[buffer].count_ones(..));
    let mut fresh_bytes = 0;
    for heir in order {
        let mut wanted = sizes[heir];
        while wanted > 0
            && let Some(donor) = flow.find_donor(heir)
        {
            wanted -= flow.claim(heir, donor, wanted);
            deadline.remains()?;
        }
        fresh_bytes += wanted;
    }
    Some(fresh_bytes)
}

struct Flow<'a> {
    earlier: &'a [FixedBitSet],
    /// For each buffer, the bytes that no later one has inherited.
    unclaimed: Vec<u64>,
    /// For each buffer, who has inherited how many of its bytes.
    heirs: Vec<BTreeMap<usize, u64>>,
    /// Donors from which a search found no unclaimed bytes. No later search will.
    exhausted: FixedBitSet,
    donor_reached_from: Vec<usize>,
    heir_reached_from: Vec<usize>,
}

impl Flow<'_> {
    /// The nearest buffer with bytes for `heir`, or for another heir that could then make way.
    fn find_donor(&mut self, heir: usize) -> Option<usize> {
        let mut seen_donors = self.exhausted.clone();
        let mut seen_heirs = FixedBitSet::with_capacity(self.heirs.len());
        seen_heirs.insert(heir);
        let mut queue = VecDeque::from([heir]);
        while let Some(heir) = queue.pop_front() {
            let mut donors = self.earlier[heir].clone();
            donors.difference_with(&seen_donors);
            seen_donors.union_with(&donors);
            if let Some(donor) = donors.ones().rev().find(|&donor| self.unclaimed[donor] > 0) {
                self.donor_reached_from[donor] = heir;
                return Some(donor);
            }
            for donor in donors.ones() {
                self.donor_reached_from[donor] = heir;
                for &rival in self.heirs[donor].keys().filter(|&&rival| !seen_heirs.put(rival)) {
                    self.heir_reached_from[rival] = donor;
                    queue.push_back(rival);
                }
            }
        }
        self.exhausted = seen_donors;
        None
    }

    /// Moves up to `wanted` bytes along the path that `find_donor` took, and returns how many.
    fn claim(&mut self, claimant: usize, donor: usize, wanted: u64) -> u64 {
        let mut bytes = wanted.min(self.unclaimed[donor]);
        let mut heir = self.donor_reached_from[donor];
        let (mut gains, mut losses) = (vec![(donor, heir)], Vec::new());
        while heir != claimant {
            let former_donor = self.heir_reached_from[heir];
            bytes = bytes.min(self.heirs[former_donor][&heir]);
            losses.push((former_donor, heir));
            heir = self.donor_reached_from[former_donor];
            gains.push((former_donor, heir));
        }
        self.unclaimed[donor] -= bytes;
        for (donor, heir) in gains {
            *self.heirs[donor].entry(heir).or_default() += bytes;
        }
        for (donor, heir) in losses {
            if let Some(left) = self.heirs[donor].remove(&heir).filter(|&held| held > bytes) {
                self.heirs[donor].insert(heir, left - bytes);
            }
        }
        bytes
    }
}
