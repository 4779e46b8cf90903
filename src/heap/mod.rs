//! Carries out what placement decides, behind the pool's one lock.
//!
//! A function that takes a [`Heap`] runs wholly under the lock. One that takes a [`HeapGuard`] may
//! let the lock go, to wait for the GPU or to make a run of driver calls. It first takes the ranges
//! that it works on off the free lists, and whatever else it has read is stale afterwards.
//!
//! Overflow, vectors, sharing between processes and sleep are built on top, each as a [`Feature`].

mod budget;
mod deferred;
mod feature;
mod grow;
mod guard;
mod jobs;
mod last_work;
mod lock;
mod origin;
mod place;
mod reclaim;
mod settings;
mod state;

pub(crate) use self::deferred::DeferredFree;
pub(crate) use self::feature::{Feature, FeatureId, Key, Reclaim, SharedPart, Usage};
#[cfg(test)]
pub(crate) use self::jobs::BEFORE_PAUSE;
pub(crate) use self::last_work::LastWork;
pub(crate) use self::lock::HeapLock;
pub(crate) use self::origin::Origin;
pub(crate) use self::place::Attempt;
pub(crate) use self::settings::Settings;
pub(crate) use self::state::{Heap, HeapGuard};
