//! Where the allocators run: on the GPU, or on an imitation card in host memory.

use clap::ValueEnum;
use serde::Serialize;
use vmpool_cli::error::{Error, Result};
use vmpool_cli::output;
use vmpool_cli::size::Bytes;
use vmpool_settings::parse_size;

use crate::card::Card;

const HOST_CARD: u64 = 80 << 30;
const HOST_GRANULE: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum BackendName {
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
    /// Imitate a card of this size on the host backend [default: 80GiB, or a higher limit]
    #[arg(long, value_name = "SIZE", value_parser = card_size)]
    card: Option<u64>,
}

fn card_size(text: &str) -> Result<u64, String> {
    let size = parse_size(text)?;
    (size >= HOST_GRANULE).then_some(size).ok_or("must be at least a granule, 2MiB".into())
}

pub enum Backend {
    Cuda(Card),
    /// With the card's size.
    Host(u64),
}

impl Backend {
    /// The backend that was asked for, or else the GPU if there is one, and a line that says which.
    /// An imitation card of no given size has room for `limit`.
    pub fn choose(args: &BackendArgs, limit: Option<u64>) -> Result<(Self, String)> {
        let size = args.card.unwrap_or(HOST_CARD.max(limit.unwrap_or(0)));
        let shown = Bytes(size).to_string().replace(".00", "");
        let host = format!("an imitation {shown} card, whose times are not a GPU's");
        match (args.backend, args.card) {
            (Some(BackendName::Cuda), Some(_)) => Err(Error::BadInput(
                "`--card` imitates a card on the host backend: on a GPU, use `--limit`".into(),
            )),
            (Some(BackendName::Host), _) | (_, Some(_)) => Ok((Self::Host(size), host)),
            (wanted, None) => match Card::open() {
                Ok(card) => Ok((Self::Cuda(card), card.name()?)),
                Err(_) if wanted.is_none() => {
                    Ok((Self::Host(size), format!("no usable GPU, so {host}")))
                }
                Err(why) => Err(Error::BadInput(format!("{why}; `--backend host` needs no GPU"))),
            },
        }
    }

    /// The host backend maps its memory for real, and Linux limits a process's separate mappings.
    pub fn warn_if_too_many_granules(&self, live: u64) {
        let Self::Host(size) = *self else { return };
        let setting = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        if setting.trim().parse().is_ok_and(|most: u64| live.min(size) / HOST_GRANULE > most) {
            output::note(
                "note: memory of this size may be scattered over more mappings than the system \
                 allows: if the run fails, raise `vm.max_map_count` with sysctl",
            );
        }
    }

    /// The memory that a new pool could have.
    pub fn free(&self) -> Result<u64> {
        match *self {
            Self::Cuda(card) => card.free(),
            Self::Host(size) => Ok(size),
        }
    }

    pub fn name(&self) -> BackendName {
        match self {
            Self::Cuda(_) => BackendName::Cuda,
            Self::Host(_) => BackendName::Host,
        }
    }

    pub fn card(&self) -> Option<Card> {
        match *self {
            Self::Cuda(card) => Some(card),
            Self::Host(_) => None,
        }
    }
}

impl std::fmt::Display for BackendName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(if *self == Self::Cuda { "cuda" } else { "host" })
    }
}
