//! Counts what the process has of each card, so that one limit binds all who allocate.
//!
//! That is every chunk, whether a pool or the program has created it, and each allocation that was
//! left to the driver. With no limit nothing is counted. No other module's lock is taken under
//! these.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use vmpool_lock::sync::Unpoisoned;
use vmpool_sys::{CUdeviceptr, CUresult};

use crate::driver::{Context, Device, Outcome};
use crate::entry::{limit, watch_forks};

static USED: Mutex<BTreeMap<Device, usize>> = Mutex::new(BTreeMap::new());

/// Some bytes of a device's limit, which it gives back as it is dropped.
pub struct Charge {
    device: Device,
    len: usize,
}

/// What keeps memory from going back to the card.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    /// A chunk's handle. There is an entry for each count on it.
    Handle(u64),
    Mapping(CUdeviceptr),
    Allocation(CUdeviceptr),
}

/// What else ends an allocation, if no free does.
#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    Freed,
    EndOf(Context),
    /// A graph's memory comes and goes with its launches, so it counts only while it is captured.
    CapturesEnd,
}

type Entries = BTreeMap<Holder, Vec<(Arc<Charge>, Until)>>;

fn entries() -> MutexGuard<'static, Entries> {
    static ENTRIES: Mutex<Entries> = Mutex::new(BTreeMap::new());
    watch_forks();
    ENTRIES.lock().unpoisoned()
}

impl Charge {
    /// `None` if there is no limit.
    pub fn new(device: Device, len: usize) -> Outcome<Option<Arc<Self>>> {
        let Some(limit) = limit() else { return Ok(None) };
        watch_forks();
        let mut all = USED.lock().unpoisoned();
        let used = all.entry(device).or_default();
        *used = used.checked_add(len).filter(|&it| it <= limit).ok_or(CUresult::OUT_OF_MEMORY)?;
        Ok(Some(Arc::new(Self { device, len })))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        USED.lock().unpoisoned().entry(self.device).and_modify(|used| *used -= self.len);
    }
}

/// How much more the process may have of a device, if there is a limit.
pub fn room(device: Device) -> Option<usize> {
    Some(limit()? - USED.lock().unpoisoned().get(&device).unwrap_or(&0))
}

pub fn keep(holder: Holder, charge: Arc<Charge>, until: Until) {
    entries().entry(holder).or_default().push((charge, until));
}

/// Makes `new` hold the memory that `old` does, if that is counted.
pub fn share(old: Holder, new: Holder) {
    let find = || Some(Arc::clone(&entries().get(&old)?.last()?.0));
    if let Some(charge) = limit().and_then(|_| find()) {
        keep(new, charge, Until::Freed);
    }
}

/// The mapping that an address is in, if it is in any that is counted.
pub fn mapping_at(address: CUdeviceptr) -> Option<Holder> {
    limit()?;
    let entries = entries();
    let (&holder, charges) = entries.range(..=Holder::Mapping(address)).next_back()?;
    let len = charges.last()?.0.len as u64;
    matches!(holder, Holder::Mapping(start) if address - start < len).then_some(holder)
}

/// Runs `driver`, which ends one count on each holder whose number is in `range`.
pub fn end(kind: fn(u64) -> Holder, range: Range<u64>, driver: impl Fn() -> Outcome) -> Outcome {
    if limit().is_none() {
        return driver();
    }
    // They are taken out first, since another thread may get the same numbers at once.
    let mut all = entries();
    let within = all.range_mut(kind(range.start)..kind(range.end));
    let ended = Vec::from_iter(within.filter_map(|(&holder, it)| Some((holder, it.pop()?))));
    for (holder, _) in &ended {
        if all.get(holder).is_some_and(Vec::is_empty) {
            all.remove(holder);
        }
    }
    drop(all);
    driver().inspect_err(|_| {
        ended.into_iter().for_each(|(holder, (charge, until))| keep(holder, charge, until));
    })
}

/// Forgets the allocations that were to last until `now`.
pub fn expire(now: Until) {
    entries().retain(|_, charges| {
        charges.retain(|(_, until)| *until != now);
        !charges.is_empty()
    });
}
