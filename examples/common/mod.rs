//! How the examples find a card.

#![allow(dead_code, reason = "each example uses its own part")]

use std::sync::Arc;

use cudarc::driver::CudaContext;
use vmpool::testing::HostCard;
use vmpool::{ErrorKind, Pool, PoolBuilder};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn why_no_gpu() -> Option<vmpool::Error> {
    Pool::new(0).err().filter(|error| error.kind() == ErrorKind::NoDriver)
}

/// For an example that runs kernels. With no GPU it says so and exits, where cudarc would panic.
pub fn gpu() -> Result<Arc<CudaContext>> {
    if let Some(why) = why_no_gpu() {
        eprintln!("This example runs kernels, so it needs a GPU: {why}");
        std::process::exit(1);
    }
    Ok(CudaContext::new(0)?)
}

/// For an example that runs none. It gives builders on the GPU, or else on a host card.
pub fn any_card() -> impl Fn() -> PoolBuilder {
    let host = why_no_gpu().map(|why| {
        println!("No GPU, so this runs on an imitation in host memory: {why}");
        HostCard::new(8 << 30)
    });
    move || host.clone().map_or_else(Pool::builder, |card| Pool::builder().host(card))
}
