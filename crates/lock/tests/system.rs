//! The locks under a scheduler or a sandbox that is not the usual one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use vmpool_lock::exclusion::Bias;
use vmpool_lock::sync::{has_heavy_fence, heavy_fence, light_fence};

/// A real-time thread that only yields never lets one of lower priority run.
#[test]
fn a_thread_that_waits_for_the_owner_gives_up_its_processor() {
    let (bias, (tell, told)) = (Bias::default(), mpsc::channel());
    thread::scope(|scope| {
        let _inside = bias.enter().unwrap();
        scope.spawn(|| {
            tell.send(fs::canonicalize("/proc/thread-self").unwrap()).unwrap();
            bias.wait_until_empty();
        });
        let (status, start) = (told.recv().unwrap().join("status"), Instant::now());
        let sleeps = || {
            let text = fs::read_to_string(&status).unwrap();
            let count = text.lines().find_map(|it| it.strip_prefix("voluntary_ctxt_switches:"));
            count.unwrap().trim().parse::<u64>().unwrap()
        };
        let before = sleeps();
        while sleeps() < before + 10 {
            assert!(start.elapsed() < Duration::from_secs(20), "it stays ready to run");
            thread::yield_now();
        }
    });
}

/// Makes these system calls fail on this thread.
fn refuse(calls: &[libc::c_long]) {
    let op = |code: u32, k: u32, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = vec![op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(op(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1));
        filter.push(op(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0));
    }
    filter.push(op(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call, which copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
fn the_heavy_fence_holds_without_a_pause_once_a_sandbox_refuses_membarrier() {
    const ROUNDS: usize = 100;
    assert!(has_heavy_fence(), "this needs a kernel with `membarrier`");
    let stores = [(); 2].map(|()| AtomicUsize::new(0));
    // Each side stores the round, fences, and says whether it sees the other's store.
    let race = |side: usize, fence: fn()| {
        let round = |round| {
            let start = Instant::now();
            while stores[1 - side].load(Relaxed) + 1 < round {
                assert!(start.elapsed() < Duration::from_secs(20), "the other side has stopped");
                thread::yield_now();
            }
            stores[side].store(round, Relaxed);
            fence();
            stores[1 - side].load(Relaxed) >= round
        };
        Vec::from_iter((1..=ROUNDS).map(round))
    };
    let processors = || {
        let status = fs::read_to_string("/proc/thread-self/status").unwrap();
        status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap().to_owned()
    };
    let (heavy, light) = thread::scope(|scope| {
        let sandboxed = scope.spawn(|| {
            // A refused sleep is a panic.
            refuse(&[libc::SYS_membarrier, libc::SYS_nanosleep, libc::SYS_clock_nanosleep]);
            let (before, seen) = (processors(), race(0, heavy_fence));
            assert_eq!(processors(), before);
            seen
        });
        let light = race(1, light_fence);
        (sandboxed.join().unwrap(), light)
    });
    assert!(heavy.into_iter().zip(light).all(|(a, b)| a || b), "both missed the other's store");
}
