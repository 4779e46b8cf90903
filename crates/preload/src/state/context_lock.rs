//! A lock for each context, which is the only one that is held while a thread waits for the GPU.
//!
//! A thread that uses the context or its pool takes it shared. One that ends the context, opens its
//! pool, or begins or ends a capture in it takes it exclusively. So threads can allocate beside a
//! capture that has no scope, and a wait delays only the calls that need its context.
//!
//! A thread holds the lock of one context at most.

use std::collections::BTreeMap;
use std::sync::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use vmpool_lock::sync::Unpoisoned;

use crate::driver::{self, Context};
use crate::entry::watch_forks;

pub type Shared = RwLockReadGuard<'static, ()>;

/// Proves that no other thread is using the context.
pub struct Exclusive {
    pub context: Context,
    _guard: RwLockWriteGuard<'static, ()>,
}

pub fn shared(context: Context) -> Shared {
    of(context).read().unpoisoned()
}

pub fn exclusive(context: Context) -> Exclusive {
    Exclusive { context, _guard: of(context).write().unpoisoned() }
}

/// A lock outlasts its context, and serves the next one that has the same handle.
fn of(context: Context) -> &'static RwLock<()> {
    static LOCKS: Mutex<BTreeMap<Context, &RwLock<()>>> = Mutex::new(BTreeMap::new());
    watch_forks();
    // A library's constructor may allocate, with the loader's lock held. So that lock comes first.
    driver::find_all();
    LOCKS.lock().unpoisoned().entry(context).or_insert_with(|| Box::leak(Box::default()))
}
