//! A pair of fences, of which one costs nothing and the other a system call.

use std::ffi::c_int;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence, fence};
use std::time::Duration;
use std::{mem, thread};

use once_cell::race::OnceBool;

/// Far longer than any processor holds a store back, though no manual says so.
const STORE_DELAY: Duration = Duration::from_millis(20);

/// A full fence with respect to [`heavy_fence`], at the cost of no instruction.
/// Rely on it only if [`has_heavy_fence`].
#[inline]
pub fn light_fence() {
    compiler_fence(SeqCst);
}

/// Makes every thread of the process pass a full fence, if any may rely on that.
pub fn heavy_fence() {
    if has_heavy_fence() && !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        // A sandbox has been entered since.
        fence(SeqCst);
        if !visit_every_processor() {
            // Only the kernel can interrupt another thread, and it refuses to.
            thread::sleep(STORE_DELAY);
        }
        fence(SeqCst);
    }
}

/// Whether the kernel offers [`heavy_fence`]. The first call can take some milliseconds.
pub fn has_heavy_fence() -> bool {
    // Threads may race to ask. A lock could be held at a fork, and for ever in the child.
    static IS_REGISTERED: OnceBool = OnceBool::new();
    IS_REGISTERED.get_or_init(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED))
}

fn membarrier(command: c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Runs this thread on each processor of its cpuset in turn, and says whether it could.
///
/// Whatever ran there is switched out, which is a full fence. `membarrier` itself relies on that
/// for the threads that it does not interrupt.
#[cold]
fn visit_every_processor() -> bool {
    let Some(usual) = affinity() else { return false };
    // The kernel leaves out those that are offline or not in the cpuset.
    let all = set_affinity(&[u64::MAX; _]).then(affinity).flatten();
    let has_visited = all.is_some_and(|all| {
        let mut places = (0..all.len()).flat_map(|word| (0..64).map(move |bit| (word, 1 << bit)));
        places.all(|(word, bit)| {
            all[word] & bit == 0
                || set_affinity(&std::array::from_fn(|it| if it == word { bit } else { 0 }))
        })
    });
    set_affinity(&usual);
    has_visited
}

/// A bit for each processor that a kernel can have.
type Processors = [u64; 128];

fn affinity() -> Option<Processors> {
    let mut set: Processors = [0; _];
    // SAFETY: the pointer is to that many bytes, which are aligned as the kernel's are.
    let code = unsafe { libc::sched_getaffinity(0, mem::size_of_val(&set), (&raw mut set).cast()) };
    (code == 0).then_some(set)
}

/// Returns once the thread runs on one of `set`.
fn set_affinity(set: &Processors) -> bool {
    // SAFETY: as above.
    unsafe { libc::sched_setaffinity(0, mem::size_of_val(set), set.as_ptr().cast()) == 0 }
}
