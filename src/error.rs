//! What can go wrong, and how it is told.

use std::fmt;

use crate::bytes::Bytes;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The kind of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Out of memory: the request would take the pool past its limit.
    Limit,
    /// Out of memory: the card has too little free, after any headroom.
    CardFull,
    /// Out of memory: the driver grants no more addresses.
    AddressSpace,
    /// Out of memory: the request exceeds what is left of a [`Reservation`](crate::Reservation).
    ReservationSpent,
    /// The request makes no sense: a bad alignment, size, index or setting.
    InvalidRequest,
    /// There is no usable driver or card.
    NoDriver,
    /// The card, or this kind of pool, cannot do that.
    Unsupported,
    /// A driver call failed. [`Error::driver_call`] says which.
    Driver,
    /// A graph capture stands in the way.
    Capturing,
    /// The pool or a tag is asleep, and must be woken first.
    Asleep,
    /// The pool belongs to the parent of this forked process.
    Forked,
    /// A trace file could not be written, or another process could not be talked to.
    Io,
    /// The block that a [`Ticket`](crate::Ticket) names was freed, or its process has ended.
    Gone,
    /// A block that an importer has stands in the way.
    Exported,
}

/// Any failure of this crate. One pointer wide, so that results stay small.
///
/// ```
/// # use vmpool::{ErrorKind, Pool, testing::HostCard};
/// # let pool = Pool::builder().host(HostCard::new(1 << 30)).limit(64 << 20).build()?;
/// // The pool's limit is 64 MiB.
/// let error = pool.stream().alloc::<u8>(100 << 20).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Limit);
/// assert_eq!(error.shortage().map(|it| it.would_fit), Some(64 << 20));
/// # Ok::<(), vmpool::Error>(())
/// ```
#[derive(Clone, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Cause>);

#[derive(Clone, Debug, thiserror::Error)]
enum Cause {
    #[error("{1}")]
    Plain(ErrorKind, String),
    #[error("{function} failed: {meaning}")]
    Driver { function: &'static str, code: u32, meaning: String },
    #[error("{0}")]
    OutOfMemory(Shortage),
}

impl Error {
    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        match &*self.0 {
            Cause::Plain(kind, _) => *kind,
            Cause::Driver { .. } => ErrorKind::Driver,
            Cause::OutOfMemory(shortage) => shortage.kind,
        }
    }

    /// Whether memory or addresses ran out, so that freeing some might help.
    pub fn is_out_of_memory(&self) -> bool {
        self.shortage().is_some()
    }

    /// The figures behind an out-of-memory error.
    pub fn shortage(&self) -> Option<&Shortage> {
        match &*self.0 {
            Cause::OutOfMemory(shortage) => Some(shortage),
            _ => None,
        }
    }

    /// The name of the driver function that failed, and its result code.
    pub fn driver_call(&self) -> Option<(&'static str, u32)> {
        match &*self.0 {
            Cause::Driver { function, code, .. } => Some((function, *code)),
            _ => None,
        }
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Cause::Plain(kind, message.to_string())))
    }

    #[cold]
    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidRequest, message)
    }

    #[cold]
    pub(crate) fn failed_call(
        function: &'static str,
        code: u32,
        meaning: impl fmt::Display,
    ) -> Self {
        Self(Box::new(Cause::Driver { function, code, meaning: meaning.to_string() }))
    }

    /// An out-of-memory error whose figures the pool fills in before a caller sees it.
    #[cold]
    pub(crate) fn out_of_memory(kind: ErrorKind, available: usize) -> Self {
        let (requested, live, held, stranded, reserved, hint, overflow) = Default::default();
        let would_fit = if kind == ErrorKind::ReservationSpent { available } else { 0 };
        let shortage = Shortage {
            kind,
            available,
            capacity: usize::MAX,
            reserved,
            hint,
            overflow,
            requested,
            live,
            held,
            stranded,
            would_fit,
        };
        Self(Box::new(Cause::OutOfMemory(shortage)))
    }

    /// Whether host memory is open to the request that this refused.
    pub(crate) fn can_overflow(&self) -> bool {
        let is_open = |it: &Shortage| matches!(it.overflow, Overflow::Bounded { .. });
        self.shortage().is_some_and(|it| it.could_fit_later() && is_open(it))
    }

    /// Says what was asked for, if memory ran out.
    pub(crate) fn asking(mut self, requested: usize) -> Self {
        self.shortage_mut().into_iter().for_each(|shortage| shortage.requested = requested);
        self
    }

    pub(crate) fn shortage_mut(&mut self) -> Option<&mut Shortage> {
        match &mut *self.0 {
            Cause::OutOfMemory(shortage) => Some(shortage),
            _ => None,
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// The state of a pool when it ran out of memory, in bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shortage {
    kind: ErrorKind,
    /// The limit, the card's free memory or the rest of the reservation, according to `kind`.
    available: usize,
    /// The most that the pool could ever hold.
    pub(crate) capacity: usize,
    /// See [`Stats::reserved`](crate::Stats::reserved).
    pub(crate) reserved: usize,
    /// What would recover the stranded bytes, if they are the cause.
    pub(crate) hint: Option<&'static str>,
    pub(crate) overflow: Overflow,
    /// What the failed call asked for.
    pub requested: usize,
    /// What callers hold. See [`Stats::live`](crate::Stats::live).
    pub live: usize,
    /// What the pool has from the driver. See [`Stats::held`](crate::Stats::held).
    pub held: usize,
    /// What is free but pinned by live neighbours. See [`Stats::stranded`](crate::Stats::stranded).
    pub stranded: usize,
    /// A request of this size would have fitted, unless a capture held some of it: what is left of
    /// a spent reservation, or else the whole granules that were free or could be had.
    pub would_fit: usize,
}

/// Why host memory did not make up for a shortage.
#[derive(Clone, Debug, Default)]
pub(crate) enum Overflow {
    #[default]
    Off,
    /// It is not for such a request, which this names.
    Barred(&'static str),
    Bounded {
        bound: usize,
        used: usize,
    },
    /// The driver gave none, with this error.
    Refused {
        bound: usize,
        error: Error,
    },
}

impl Overflow {
    /// How much more the request could have had of it.
    fn left(&self) -> usize {
        match self {
            Self::Bounded { bound, used } => bound.saturating_sub(*used),
            _ => 0,
        }
    }
}

impl Shortage {
    /// Whether the request would succeed if others freed enough.
    pub(crate) fn could_fit_later(&self) -> bool {
        matches!(self.kind, ErrorKind::Limit | ErrorKind::CardFull) && !self.is_hopeless()
    }

    fn is_hopeless(&self) -> bool {
        let beyond_card = self.requested.saturating_sub(self.capacity);
        match self.overflow {
            Overflow::Off | Overflow::Barred(_) => beyond_card > 0,
            Overflow::Bounded { bound, .. } | Overflow::Refused { bound, .. } => {
                beyond_card > bound
            }
        }
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let available = Bytes(self.available);
        write!(f, "out of memory: asked for {}, but ", Bytes(self.requested))?;
        if matches!(self.kind, ErrorKind::Limit | ErrorKind::CardFull) {
            match self.would_fit.saturating_add(self.overflow.left()) {
                0 => write!(f, "no room is left: ")?,
                most if most < self.requested => write!(f, "only {} would fit: ", Bytes(most))?,
                _ => {} // A capture held it, or the caller would not wait.
            }
        }
        let is_hopeless = self.is_hopeless();
        let advice = match self.kind {
            ErrorKind::Limit if is_hopeless => {
                write!(f, "the pool's limit is {available}")?;
                "It can never fit: raise the limit, or ask for less"
            }
            ErrorKind::CardFull if is_hopeless => {
                write!(f, "the card has {} in all", Bytes(self.capacity))?;
                "It can never fit: ask for less"
            }
            ErrorKind::Limit => {
                write!(f, "the pool's limit is {available}")?;
                "Free some blocks or raise the limit"
            }
            ErrorKind::CardFull => {
                write!(f, "the card has {available} left besides what the pool holds")?;
                "Free some blocks, or see what else holds the card with `vmpool info`"
            }
            ErrorKind::ReservationSpent => {
                write!(f, "the reservation has {available} left")?;
                "Free some of its blocks or reserve more"
            }
            _ => {
                write!(f, "the driver grants no more address space")?;
                "Give vectors a smaller maximum capacity, or raise `ulimit -v`"
            }
        };
        let (live, held, stranded) = (Bytes(self.live), Bytes(self.held), Bytes(self.stranded));
        write!(f, " ({live} live, {held} held, {stranded} stranded). {advice}")?;
        if self.reserved > 0 && !is_hopeless && self.kind != ErrorKind::ReservationSpent {
            let reserved = Bytes(self.reserved);
            write!(f, "; {reserved} are free but set aside for a reservation or a graph")?;
        }
        match &self.overflow {
            Overflow::Off => {}
            Overflow::Barred(request) => write!(f, "; {request} does not overflow to host memory")?,
            Overflow::Bounded { bound, .. } => {
                let (left, bound) = (Bytes(self.overflow.left()), Bytes(*bound));
                write!(f, "; the overflow to host memory has {left} left of {bound}")?;
            }
            Overflow::Refused { error, .. } => {
                write!(f, "; the host has no memory to overflow to ({error})")?
            }
        }
        self.hint.map_or(Ok(()), |hint| write!(f, "; {hint}"))
    }
}
