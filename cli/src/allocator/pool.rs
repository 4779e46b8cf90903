//! vmpool itself, on a GPU or on the host backend.

use vmpool::testing::HostCard;
use vmpool::{DeviceBuffer, Extent, Pool, Stream};
use vmpool_cli::error::Result;
use vmpool_settings::parse_size;

use super::backend::Backend;
use super::interface::{Allocator, Usage};

/// The flags that configure a pool.
#[derive(Clone, Copy, Default, clap::Args)]
pub struct Settings {
    /// The most that the pool may hold, in bytes or as 8GiB, 1.5G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub limit: Option<u64>,
    /// The most host memory that may make up for what the card or the limit lacks
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub overflow: Option<u64>,
    /// The largest chunk that the pool takes from the driver
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_chunk: Option<u64>,
    /// Keep large chunks, and compact when a request would otherwise fail
    #[arg(long)]
    pub compact: bool,
}

/// A pool with one stream for each of a trace's.
pub struct Pooled {
    pub pool: Pool,
    streams: Vec<Stream>,
}

impl Pooled {
    pub fn new(backend: &Backend, settings: Settings, streams: usize) -> Result<Self> {
        let mut builder = Pool::builder().overflow(settings.overflow.unwrap_or(0) as usize);
        if backend.gpu.is_none() {
            builder = builder.host(HostCard::new(backend.host_size as usize));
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

    fn layout(&self) -> Vec<Extent> {
        self.pool.layout()
    }
}
