//! vmpool itself, on a GPU or on the host backend.

use vmpool::testing::HostCard;
use vmpool::{DeviceBuffer, Extent, ExtentKind, Pool, Stream};
use vmpool_cli::error::Result;

use super::backend::Backend;
use super::interface::{Allocator, Content, Span, Usage};

#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    pub limit: Option<u64>,
    pub overflow: Option<u64>,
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
        let mut builder = Pool::builder().overflow(settings.overflow.unwrap_or(0) as usize);
        if let Backend::Host(size) = *backend {
            builder = builder.host(HostCard::new(size as usize));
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

    fn record_use(&mut self, block: &mut Self::Block, stream: u16) -> Result<()> {
        Ok(block.record_use(&self.streams[usize::from(stream)])?)
    }

    fn trim(&mut self) -> Result<()> {
        Ok(self.pool.trim().map(drop)?)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.streams.iter().try_for_each(Stream::synchronize)?;
        self.pool.take_error().map_or(Ok(()), |in_a_free| Err(in_a_free.into()))
    }

    fn usage(&mut self) -> Result<Usage> {
        let stats = self.pool.stats();
        let (held, peak_held) = (stats.held as u64, stats.peak_held as u64);
        let peak_overflow = stats.peak_overflow as u64;
        Ok(Usage { held, peak_held, peak_overflow, driver_calls: stats.driver_calls })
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
