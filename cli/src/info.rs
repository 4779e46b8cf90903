//! `vmpool info`: what a card can do and where its memory is, or why there is none to use.

use std::fmt;

use serde::{Serialize, Serializer};
use vmpool::{Card, MemoryKind, Pool, PoolBuilder, Report};
use vmpool_cli::error::Result;
use vmpool_cli::output;
use vmpool_cli::size::Bytes;
use vmpool_sys as sys;

use crate::card::{self, cu};

#[derive(clap::Args)]
pub struct Args {
    /// The GPU's ordinal.
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: u32,
    /// Print one JSON object instead of a table.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Info {
    usable: bool,
    device: u32,
    #[serde(flatten)]
    model: Model,
    /// `None` if no kind of pool can be made.
    granule_bytes: Option<usize>,
    pools: Vec<Ability>,
    stack_limit_bytes: usize,
    #[serde(serialize_with = "in_bytes")]
    memory: Report,
}

#[derive(Serialize)]
struct Model {
    name: String,
    compute_capability: String,
    /// The newest that the driver supports.
    cuda_version: String,
    rdma: bool,
}

/// Whether a pool of one kind of memory could be made, found out by making one.
#[derive(Serialize)]
struct Ability {
    memory: &'static str,
    supported: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

#[derive(Serialize)]
struct NoDriver {
    usable: bool,
    reason: String,
}

impl fmt::Display for NoDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "No usable driver: {}", self.reason)
    }
}

/// A missing driver is reported like any other finding, and is not an error.
pub fn run(args: &Args) -> Result<()> {
    let card = match Card::new(args.device) {
        Err(error) if error.kind() == vmpool::ErrorKind::NoDriver => {
            return output::print(
                &NoDriver { usable: false, reason: error.to_string() },
                args.json,
            );
        }
        card => card?,
    };
    let model = Model::read(args.device)?;
    let info = Info::gather(args.device, model, &card, || Pool::builder().device(args.device))?;
    output::print(&info, args.json)
}

impl Info {
    fn gather(
        device: u32,
        model: Model,
        card: &Card,
        builder: impl Fn() -> PoolBuilder,
    ) -> Result<Self> {
        // First, so that the pools below leave no mark on it.
        let (memory, stack_limit_bytes) = (card.report()?, card.stack_limit()?);
        let kinds = [
            ("device", MemoryKind::Device),
            ("pinned", MemoryKind::Pinned),
            ("managed", MemoryKind::Managed),
        ];
        let tries = kinds.map(|(name, kind)| (name, builder().memory(kind).build()));
        let granule_bytes =
            tries.iter().find_map(|(_, pool)| pool.as_ref().ok().map(Pool::granule));
        let pools = Vec::from(tries.map(|(memory, pool)| Ability {
            memory,
            supported: pool.is_ok(),
            reason: pool.err().map(|error| error.to_string()),
        }));
        let usable = granule_bytes.is_some();
        Ok(Self { usable, device, model, granule_bytes, pools, stack_limit_bytes, memory })
    }
}

impl Model {
    fn read(ordinal: u32) -> Result<Self> {
        let (card, mut version) = (card::Card::find(ordinal)?, 0);
        // SAFETY: the pointer is to an `int`.
        unsafe { cu!(card.driver, cuDriverGetVersion(&mut version)) }?;
        let major = card.attribute(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = card.attribute(sys::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let rdma =
            card.attribute(sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?;
        Ok(Self {
            name: card.name()?,
            compute_capability: format!("{major}.{minor}"),
            cuda_version: format!("{}.{}", version / 1000, version % 1000 / 10),
            rdma: rdma != 0,
        })
    }
}

/// With no pool, the memory in use divides only into kernel stacks and the rest, both estimated.
fn in_bytes<S: Serializer>(report: &Report, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map([
        ("in_use_bytes", report.in_use),
        ("estimated_stacks_bytes", report.stacks),
        ("estimated_other_bytes", report.other),
        ("free_bytes", report.free),
    ])
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Model { name, compute_capability, cuda_version, rdma } = &self.model;
        writeln!(f, "device {}: {name}", self.device)?;
        let mut row = |name: &str, value: &dyn fmt::Display| writeln!(f, "  {name:<20}{value}");
        row("compute capability", compute_capability)?;
        row("driver", &format_args!("CUDA {cuda_version}"))?;
        if let Some(granule) = self.granule_bytes {
            row("granule", &Bytes(granule as u64))?;
        }
        for Ability { memory, reason, .. } in &self.pools {
            let answer = reason.as_ref().map_or("yes".to_owned(), |why| format!("no: {why}"));
            row(&format!("{memory} pools"), &answer)?;
        }
        row("GPUDirect RDMA", &if *rdma { "yes" } else { "no" })?;
        row("stack limit", &format_args!("{} a thread", Bytes(self.stack_limit_bytes as u64)))?;
        writeln!(f, "\n{}", self.memory)?;
        writeln!(f, "\nThese figures include the context that this command made to get them.")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use vmpool::testing::HostCard;

    use super::*;

    fn info_of(card: &HostCard) -> Info {
        let [name, compute_capability, cuda_version] = ["Imitation", "9.0", "13.0"].map(Into::into);
        let model = Model { name, compute_capability, cuda_version, rdma: false };
        Info::gather(0, model, &card.clone().into(), || Pool::builder().host(card.clone())).unwrap()
    }

    #[test]
    fn another_users_memory_is_reported() {
        let card = HostCard::new(1 << 30);
        let _other = Pool::builder().host(card.clone()).premap(64 << 20).build().unwrap();
        let info = info_of(&card);
        let memory = json!({
            "in_use_bytes": 64 << 20,
            "estimated_stacks_bytes": 0,
            "estimated_other_bytes": 64 << 20,
            "free_bytes": 960 << 20,
        });
        assert_eq!(json!(info)["memory"], memory);
        assert!(info.to_string().contains("pinned pools        yes"), "{info}");
    }

    #[test]
    fn a_kind_of_pool_that_cannot_be_made_says_why() {
        let card = HostCard::new(1 << 30);
        let probe = vmpool::testing::Probe::new();
        probe.fail_from(0);
        let failing = || Pool::builder().host(card.clone()).probe(probe.clone());
        let info = Info::gather(0, info_of(&card).model, &card.clone().into(), failing).unwrap();
        assert!(!info.usable && info.pools.iter().all(|pool| !pool.supported));
        assert!(info.to_string().contains("device pools        no: cu"), "{info}");
    }
}
