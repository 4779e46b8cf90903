//! A lock for each context, which is the only one that is held while a thread waits for the GPU.
//!
//! A thread that uses the context or its pool takes it shared, by a count that it has to itself.
//! One that ends the context, opens its pool or begins a capture in it takes it exclusively. So no
//! capture begins between a thread's look for one and the call that would ruin it.
//!
//! A thread holds the lock of one context at most.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use crossbeam_utils::sync::ShardedLock;
use vmpool_lock::shard::{self, SHARDS};
use vmpool_lock::sync::{Backoff, Unpoisoned};

use crate::driver::{self, Context};
use crate::entry::watch_forks;

/// A thread that stays for this long is inside the driver, waiting for work that may in turn be
/// waiting for the thread which wants the lock. That one then goes ahead, as it would natively.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Lock {
    users: [CachePadded<AtomicUsize>; SHARDS],
    is_shut: AtomicBool,
    /// Held for as long as it is shut.
    turn: Mutex<()>,
}

pub struct Shared(&'static AtomicUsize);

/// Keeps new users out. Those who have outlasted its patience may still be there.
pub struct Exclusive {
    pub context: Context,
    lock: &'static Lock,
    _turn: MutexGuard<'static, ()>,
}

pub fn shared(context: Context) -> Shared {
    let lock = of(context);
    shard::settle();
    loop {
        let user = Shared(&lock.users[shard::usual()]);
        user.0.fetch_add(1, SeqCst);
        if !lock.is_shut.load(SeqCst) {
            return user;
        }
        drop(user);
        drop(lock.turn.lock());
    }
}

pub fn exclusive(context: Context) -> Exclusive {
    let lock = of(context);
    let guard = Exclusive { context, lock, _turn: lock.turn.lock().unpoisoned() };
    lock.is_shut.store(true, SeqCst);
    let start = Instant::now();
    guard.wait_for_users(|| start.elapsed() < PATIENCE);
    guard
}

impl Exclusive {
    /// Waits until no other thread is using the context, however long that takes.
    pub fn outwait_users(&self) {
        self.wait_for_users(|| true);
    }

    fn wait_for_users(&self, goes_on: impl Fn() -> bool) {
        let mut backoff = Backoff::default();
        while self.lock.users.iter().any(|count| count.load(SeqCst) > 0) && goes_on() {
            backoff.pause();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Drop for Exclusive {
    fn drop(&mut self) {
        self.lock.is_shut.store(false, SeqCst);
    }
}

/// A lock outlasts its context, and serves the next one that has the same handle.
fn of(context: Context) -> &'static Lock {
    static LOCKS: LazyLock<ShardedLock<BTreeMap<Context, &Lock>>> = LazyLock::new(Default::default);
    watch_forks();
    // A library's constructor may allocate, with the loader's lock held. So that lock comes first.
    driver::find_all();
    let known = LOCKS.read().unpoisoned().get(&context).copied();
    let new = || &*Box::leak(Box::default());
    known.unwrap_or_else(|| LOCKS.write().unpoisoned().entry(context).or_insert_with(new))
}
