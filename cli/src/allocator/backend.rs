//! Where the allocators run: on the GPU, or on an imitation card in host memory.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::output;
use vmpool_cli::size::Bytes;
use vmpool_settings::parse_size;

use crate::card::Card;

const HOST_CARD: u64 = 80 << 30;
const HOST_GRANULE: u64 = 2 << 20;

#[derive(Clone, Copy, ValueEnum)]
enum BackendName {
    /// The first GPU
    Cuda,
    /// An imitation card in host memory
    Host,
}

/// The flags that say where to run.
#[derive(clap::Args)]
pub struct BackendArgs {
    /// Where to run [default: the GPU if there is one]
    #[arg(long)]
    backend: Option<BackendName>,
    /// Imitate a card of this size on the host backend, from 2MiB up
    /// [default: 80GiB, or more if needed]
    #[arg(long, value_name = "SIZE", value_parser = card_size)]
    card: Option<u64>,
}

fn card_size(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    (size >= HOST_GRANULE).then_some(size).ok_or("must be at least a granule, 2MiB".into())
}

/// Serializes as the keys `backend` and `device` of a report.
#[derive(Serialize)]
pub struct Backend {
    #[serde(rename = "backend")]
    name: &'static str,
    device: String,
    /// `None` on the host backend.
    #[serde(skip)]
    pub gpu: Option<Card>,
    /// The size of the imitation card, or 0 on a GPU.
    #[serde(skip)]
    pub host_size: u64,
}

impl Backend {
    /// The backend that was asked for, or else the GPU if it has the memory that PyTorch
    /// `reserved` in a recording. An imitation card of no given size has room for that and `limit`.
    pub fn choose(args: &BackendArgs, limit: Option<u64>, reserved: Option<u64>) -> Result<Self> {
        let reserved = reserved.unwrap_or(0);
        let roomy = HOST_CARD.max(limit.unwrap_or(0)).max(reserved.saturating_mul(2));
        let host = Self::host(args.card.unwrap_or(roomy));
        let instead = |why| Ok(Self { device: format!("{why}, so {}", host.device), ..host });
        match (args.backend, args.card) {
            (Some(BackendName::Cuda), Some(_)) => Err(Error::BadInput(
                "`--card` imitates a card on the host backend: on a GPU, use `--limit`".into(),
            )),
            (Some(BackendName::Host), _) | (_, Some(_)) => Ok(host),
            (wanted, None) => match Card::open() {
                Ok(card) if wanted.is_none() && card.free()? < reserved => {
                    instead("too little free on the GPU")
                }
                Ok(card) => Self::cuda(card),
                Err(_) if wanted.is_none() => instead("no usable GPU"),
                Err(why) => Err(Error::BadInput(format!("{why}; `--backend host` needs no GPU"))),
            },
        }
    }

    pub fn cuda(card: Card) -> Result<Self> {
        Ok(Self { name: "cuda", device: card.name()?, gpu: Some(card), host_size: 0 })
    }

    pub fn host(host_size: u64) -> Self {
        let size = Bytes(host_size).short();
        let device = format!("an imitation {size} card, whose times are not a GPU's");
        Self { name: "host", device, gpu: None, host_size }
    }

    /// The host backend maps its memory for real, and Linux limits a process's separate mappings.
    pub fn warn_if_too_many_granules(&self, live: u64) {
        let granules = live.min(self.host_size) / HOST_GRANULE;
        let setting = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        if setting.trim().parse().is_ok_and(|most: u64| granules > most) {
            output::note(
                "note: memory of this size may be scattered over more mappings than the system \
                 allows: if the run fails, raise `vm.max_map_count` with sysctl",
            );
        }
    }

    /// The memory that a new pool could have.
    pub fn free(&self) -> Result<u64> {
        self.gpu.map_or(Ok(self.host_size), Card::free)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.device)
    }
}
