//! Runs the shipped source under loom, which tries the ways that threads can interleave and the
//! stale values that their loads can return.
//!
//! `weaken.sh` checks that these models fail when that source is made wrong.

#[path = "../../../src/bytes.rs"]
#[allow(dead_code, reason = "`tuning` needs it")]
mod bytes;
mod lists;
mod locks;
mod quarantine;
#[path = "../../../src/small/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the models of `lists` drive only what can race")]
mod small;
mod state;
#[path = "../../../src/tuning.rs"]
#[allow(dead_code, reason = "`small` needs a few")]
mod tuning;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use vmpool_lock::{exclusion, sync};

/// How often one execution may interrupt a thread, unless `LOOM_MAX_PREEMPTIONS` says otherwise.
/// Each one more takes several times as long.
const PREEMPTIONS: usize = 3;

/// Runs `model` in each of loom's executions.
///
/// A model returns how its race ended, and `endings` are all the ways that it can. So it fails if
/// loom never reaches the case that it is there for.
fn explore<T, const N: usize>(endings: [T; N], model: impl Fn() -> T + Send + Sync + 'static)
where
    T: Debug + Ord + Send + 'static,
{
    let reached = Arc::new(Mutex::new(BTreeSet::new()));
    let log = Arc::clone(&reached);
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound.get_or_insert(PREEMPTIONS);
    checker.check(move || {
        let ending = quarantine::during(&model);
        log.lock().unwrap().insert(ending);
    });
    assert_eq!(*reached.lock().unwrap(), BTreeSet::from(endings), "the endings differ");
}
