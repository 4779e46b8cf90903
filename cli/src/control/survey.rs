//! Finds pools, and hears what they say of themselves.

use vmpool::ErrorKind;
use vmpool::internal::{PendingOrder, PoolStatus, RemotePool};
use vmpool_cli::error::Result;

pub type Replies = Vec<(RemotePool, vmpool::Result<PoolStatus>)>;

/// The status of each pool that `is_wanted` picks. No other is disturbed.
pub fn survey(is_wanted: impl Fn(&RemotePool) -> bool) -> Result<Replies> {
    Ok(order_all(RemotePool::all()?.into_iter().filter(is_wanted), RemotePool::status))
}

/// All pools work at once, so silent ones cost one wait together. Those that have ended are left out.
pub fn order_all(
    pools: impl IntoIterator<Item = RemotePool>,
    order: impl Fn(&RemotePool) -> PendingOrder,
) -> Replies {
    let pending: Vec<_> = pools.into_iter().map(|pool| (pool, order(&pool))).collect();
    let replies = pending.into_iter().map(|(pool, order)| (pool, order.wait()));
    replies.filter(|(_, it)| !it.as_ref().is_err_and(|why| why.kind() == ErrorKind::Gone)).collect()
}

/// The start of the card's UUID, which `CUDA_VISIBLE_DEVICES` takes too.
pub fn short_card(uuid: &str) -> &str {
    uuid.get(.."GPU-12345678".len()).unwrap_or(uuid)
}
