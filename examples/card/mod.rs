//! Picks the card that an example runs on.

use vmpool::testing::HostCard;
use vmpool::{Card, ErrorKind, Pool, PoolBuilder};

/// Gives builders for the first GPU or, with `--host` or no GPU, for one imitation of it.
pub fn pools() -> impl Fn() -> PoolBuilder {
    let use_host = std::env::args().any(|arg| arg == "--host")
        || Card::new(0).is_err_and(|error| error.kind() == ErrorKind::NoDriver);
    let host = use_host.then(|| HostCard::new(8 << 30));
    println!("running on {}", if use_host { "the host backend, with no GPU" } else { "GPU 0" });
    move || host.clone().map_or_else(Pool::builder, |card| Pool::builder().host(card))
}
