//! vmpool itself, on a GPU or on the host backend.

use clap::ValueEnum;
use serde::Serialize;
use vmpool::testing::HostCard;
use vmpool::{DeviceBuffer, Extent, ExtentKind, Pool, Stream};

use super::{Allocator, Content, Span, Usage};
use crate::card::Card;
use crate::error::{Error, Result};

const HOST_CARD: usize = 80 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BackendName {
    /// The first GPU
    Cuda,
    /// An imitation 80 GiB card in host memory
    Host,
}

pub enum Backend {
    Cuda(Card),
    Host,
}

impl Backend {
    /// The backend that was asked for, or else the GPU if there is one, and a line that says which.
    pub fn choose(wanted: Option<BackendName>) -> Result<(Self, String)> {
        let host =
            format!("an imitation {} GiB card, whose times are not a GPU's", HOST_CARD >> 30);
        if wanted == Some(BackendName::Host) {
            return Ok((Self::Host, host));
        }
        match Card::open() {
            Ok(card) => Ok((Self::Cuda(card), card.name()?)),
            Err(_) if wanted.is_none() => Ok((Self::Host, format!("no usable GPU, so {host}"))),
            Err(why) => Err(Error::BadInput(format!("{why}; `--backend host` needs no GPU"))),
        }
    }

    pub fn name(&self) -> BackendName {
        match self {
            Self::Cuda(_) => BackendName::Cuda,
            Self::Host => BackendName::Host,
        }
    }

    pub fn card(&self) -> Option<Card> {
        match *self {
            Self::Cuda(card) => Some(card),
            Self::Host => None,
        }
    }
}

impl std::fmt::Display for BackendName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(if *self == Self::Cuda { "cuda" } else { "host" })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub limit: Option<u64>,
    pub max_chunk: Option<u64>,
    pub compact: bool,
}

/// A pool with one stream for each of a trace's.
pub struct Pooled {
    pool: Pool,
    streams: Vec<Stream>,
}

impl Pooled {
    pub fn new(backend: &Backend, settings: Settings, streams: usize) -> Result<Self> {
        let mut builder = Pool::builder();
        if matches!(backend, Backend::Host) {
            builder = builder.host(HostCard::new(HOST_CARD));
        }
        if let Some(limit) = settings.limit {
            builder = builder.limit(limit as usize);
        }
        if let Some(max_chunk) = settings.max_chunk {
            builder = builder.max_chunk(max_chunk as usize);
        }
        if settings.compact {
            // SAFETY: one thread uses this pool, and all work on its memory is on its streams.
            builder = unsafe { builder.compact_before_out_of_memory() };
        }
        let pool = builder.build()?;
        let streams = (0..streams).map(|_| pool.create_stream()).collect::<Result<_, _>>()?;
        Ok(Self { pool, streams })
    }

    pub fn granule(&self) -> usize {
        self.pool.granule()
    }
}

impl Allocator for Pooled {
    type Block = DeviceBuffer<u8>;

    #[inline]
    fn alloc(&mut self, bytes: u64, stream: u16) -> Result<Self::Block> {
        Ok(self.streams[usize::from(stream)].alloc(bytes as usize)?)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.streams.iter().try_for_each(Stream::synchronize)?;
        self.pool.take_error().map_or(Ok(()), |in_a_free| Err(in_a_free.into()))
    }

    fn usage(&mut self) -> Result<Usage> {
        let stats = self.pool.stats();
        let (held, peak_held) = (stats.held as u64, stats.peak_held as u64);
        Ok(Usage { held, peak_held, driver_calls: stats.driver_calls })
    }

    fn layout(&self) -> Vec<Span> {
        let span = |Extent { address, len, kind, .. }| {
            let content = match kind {
                ExtentKind::Free => Content::Free,
                ExtentKind::Slab => Content::Slab,
                _ => Content::Block,
            };
            Span { address, bytes: len as u64, content }
        };
        self.pool.layout().into_iter().map(span).collect()
    }
}
