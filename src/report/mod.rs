//! An account of every byte that a card says is in use.

mod card;

use std::fmt;
use std::ops::Sub;

pub use self::card::Card;
use crate::bytes::Bytes;
use crate::driver::MemoryInfo;
use crate::observe::Stats;

/// Where a card's memory is, in bytes. Made by [`Pool::report`](crate::Pool::report), or by
/// [`Card::report`] where there is no pool.
///
/// The [`parts`](Self::parts) add up to `in_use` exactly. The first six are those of [`Stats`].
/// Subtracting one report from another gives what changed, which is why the figures are signed.
///
/// ```
/// use vmpool::{Pool, testing::HostCard};
///
/// let pool = Pool::builder().host(HostCard::new(8 << 30)).build()?;
/// let before = pool.report()?;
/// let buffer = pool.stream().alloc::<u8>(64 << 20)?;
/// let change = pool.report()? - before;
/// assert_eq!((change.live, change.in_use), (64 << 20, 64 << 20));
/// println!("{change}");
/// # Ok::<(), vmpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// What the pool's callers asked for and still hold.
    pub live: i64,
    /// What rounding up those sizes adds.
    pub rounding: i64,
    /// Free in the pool, and ready for reuse or for [`trim`](crate::Pool::trim).
    pub cached: i64,
    /// Free in the pool, but set aside for a reservation or a graph.
    pub reserved: i64,
    /// Freed, but waiting on a fence.
    pub waiting: i64,
    /// Free, but in a chunk or a slab with something live.
    pub stranded: i64,
    /// An estimate of what the driver keeps for this context's kernel stacks: the stack limit for
    /// every thread that the card can run at once.
    pub stacks: i64,
    /// The rest: the context, libraries, other pools and other processes. It is found by
    /// subtraction, and so is an estimate too.
    pub other: i64,
    /// What the card says is in use, by every process.
    pub in_use: i64,
    /// What the card says is free.
    pub free: i64,
    /// How much of the first six is [in host memory](crate::PoolBuilder::overflow), and not on the card.
    pub overflow: i64,
    /// How much of the first six belongs to [tags](crate::Tag) that sleep while the pool is awake.
    pub asleep: i64,
    is_change: bool,
}

impl Report {
    /// `pool` holds only what is on the card.
    fn new(card: MemoryInfo, pool: Stats, stacks: usize) -> Self {
        let in_use = card.total.saturating_sub(card.free);
        // The estimate yields to what is known, as when a context has yet to set up its stacks.
        let stacks = stacks.min(in_use.saturating_sub(pool.held)) as i64;
        Self {
            live: pool.live as i64,
            rounding: pool.rounding as i64,
            cached: pool.cached as i64,
            reserved: pool.reserved as i64,
            waiting: pool.waiting as i64,
            stranded: pool.stranded as i64,
            stacks,
            other: in_use as i64 - pool.held as i64 - stacks,
            in_use: in_use as i64,
            free: card.free as i64,
            overflow: pool.overflow as i64,
            asleep: pool.asleep as i64,
            is_change: false,
        }
    }

    /// The parts of `in_use`, each with the name of its field. Any `overflow` and `asleep` come
    /// last, as amounts to take off.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, i64)> + use<> {
        self.rows().map(|(name, bytes, _)| (name, bytes))
    }

    fn rows(&self) -> impl Iterator<Item = (&'static str, i64, &'static str)> + use<> {
        let off_card = [
            ("overflow", -self.overflow, "of the pool's, in host memory"),
            ("asleep", -self.asleep, "of the pool's, in tags that sleep"),
        ];
        let usual = [
            ("live", self.live, "asked for and still held"),
            ("rounding", self.rounding, "added to those sizes"),
            ("cached", self.cached, "free in the pool"),
            ("reserved", self.reserved, "set aside for reservations and graphs"),
            ("waiting", self.waiting, "freed, behind a fence"),
            ("stranded", self.stranded, "free, but pinned by live neighbours"),
            ("stacks", self.stacks, "estimate: the driver's reservation for kernel stacks"),
            ("other", self.other, "estimate: context, libraries, other pools and processes"),
        ];
        usual.into_iter().chain(off_card.into_iter().filter(|row| row.1 != 0))
    }

    fn amount(&self, bytes: i64) -> String {
        let sign = match bytes {
            ..=-1 => "-",
            1.. if self.is_change => "+",
            _ => "",
        };
        format!("{sign}{}", Bytes(bytes.unsigned_abs() as usize))
    }
}

impl Sub for Report {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            live: self.live - earlier.live,
            rounding: self.rounding - earlier.rounding,
            cached: self.cached - earlier.cached,
            reserved: self.reserved - earlier.reserved,
            waiting: self.waiting - earlier.waiting,
            stranded: self.stranded - earlier.stranded,
            stacks: self.stacks - earlier.stacks,
            other: self.other - earlier.other,
            in_use: self.in_use - earlier.in_use,
            free: self.free - earlier.free,
            overflow: self.overflow - earlier.overflow,
            asleep: self.asleep - earlier.asleep,
            is_change: true,
        }
    }
}

/// A table, without a final newline and without the parts that are zero.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<10}{:>13}", "in use", self.amount(self.in_use))?;
        for (name, bytes, meaning) in self.rows().filter(|row| row.1 != 0) {
            writeln!(f, "  {name:<8}{:>13}  {meaning}", self.amount(bytes))?;
        }
        write!(f, "{:<10}{:>13}", "free", self.amount(self.free))
    }
}
