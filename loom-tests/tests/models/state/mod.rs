//! Races on a real stream, through the public API, over the real heap and the host backend.
//!
//! The stream is its pool's only one, so its lists, its local heap and the heap are all destroyed with it.

mod block;
mod closing;
mod drains;
mod local_heaps;
mod reopening;

use std::fmt::Debug;

use vmpool_lock::shard;
use vmpool_on_loom::Pool;
use vmpool_on_loom::testing::{HostCard, Probe};

/// Gives `model` a new pool in each execution, on a thread that owns shard 0. Once the model has
/// dropped all that it has, nothing of the pool may be left.
fn explore<T, const N: usize>(endings: [T; N], model: impl Fn(Pool) -> T + Send + Sync + 'static)
where
    T: Debug + Ord + Send + 'static,
{
    crate::explore(endings, move || {
        shard::claim(0);
        block::forget_all();
        let (card, probe) = (HostCard::new(16 << 20), Probe::new());
        let ending = model(Pool::builder().host(card).probe(probe.clone()).build().unwrap());
        assert_eq!(probe.open_handles(), 0, "the state outlived its handles and blocks");
        ending
    });
}

/// Runs `here` on this thread, against `there` on one that owns no shard.
fn race<H, T: 'static>(here: impl FnOnce() -> H, there: impl FnOnce() -> T + 'static) -> (H, T) {
    let other = loom::thread::spawn(there);
    (here(), other.join().unwrap())
}
