//! Exit, fork and a dead context. Each case runs in a process of its own.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use vmpool::{DeviceBuffer, DeviceVec, ErrorKind};

use crate::common::processes::in_own_processes;
use crate::common::*;

#[test]
fn buffers_in_statics_and_thread_locals_let_the_process_exit_cleanly() {
    static GLOBAL: OnceLock<DeviceBuffer<u8>> = OnceLock::new();
    thread_local!(static LOCAL: RefCell<Vec<DeviceBuffer<u8>>> = const { RefCell::new(Vec::new()) });
    in_own_processes(100, |rig| {
        GLOBAL.set(rig.pool().stream().alloc_zeros(MIB).unwrap()).unwrap();
        LOCAL.set([KIB, 8 * MIB].map(|size| rig.pool().stream().alloc_zeros(size).unwrap()).into());
        std::process::exit(0);
    });
}

#[test]
fn a_forked_child_drops_quietly_and_cannot_allocate() {
    in_own_processes(1, |rig| {
        let (pool, done) = (rig.pool(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    pool.stream().alloc::<u8>(64 * MIB).and_then(|_| pool.trim()).unwrap();
                }
            });
            let statuses = [(); 20].map(|()| {
                let blocks = [KIB, MIB].map(|size| Stamped::new(pool.stream(), size, 1).unwrap());
                let vec = DeviceVec::<u8>::with_capacity(pool.stream(), 4 * MIB).unwrap();
                // SAFETY: the child touches only the pool and the heap, and then exits.
                let child = unsafe { libc::fork() };
                if child == 0 {
                    let mut errors =
                        vec![blocks[0].buffer.to_vec().map(drop), pool.trim().map(drop)];
                    drop((blocks, vec));
                    errors.extend([KIB, MIB].map(|size| pool.stream().alloc::<u8>(size).map(drop)));
                    let is_right = errors
                        .iter()
                        .all(|it| it.as_ref().is_err_and(|it| it.kind() == ErrorKind::Forked));
                    // SAFETY: ends the child without running the parent's handlers.
                    unsafe { libc::_exit(i32::from(!is_right)) }
                }
                let mut status = -1;
                // SAFETY: `status` is a valid place for the result.
                unsafe { libc::waitpid(child, &mut status, 0) };
                blocks.iter().for_each(Stamped::verify);
                status
            });
            done.store(true, Ordering::Relaxed);
            assert_eq!(statuses, [0; 20]);
        });
    });
}

#[test]
fn after_a_sticky_error_calls_fail_and_drops_are_quiet() {
    in_own_processes(1, |rig| {
        let pool = rig.pool();
        let (stream, recorded) = (pool.stream(), pool.create_stream().unwrap());
        let survivor = stream.alloc_zeros::<u8>(MIB).unwrap();
        survivor.record_use(&recorded).unwrap();
        // A graph that writes to memory which has since been given back.
        let mut gone = stream.alloc::<u8>(64 * MIB).unwrap();
        let graph = rig.capture(stream, || gone.fill(1).unwrap());
        drop(gone);
        pool.trim().unwrap();
        graph.launch(stream);
        std::mem::forget(graph);

        for error in [stream.synchronize(), survivor.to_vec().map(drop)] {
            assert_eq!(error.unwrap_err().driver_call().map(|(_, code)| code), Some(700));
        }
        drop(survivor);
        assert_eq!(pool.take_error().unwrap().driver_call().map(|(_, code)| code), Some(700));
        assert!(pool.take_error().is_none());
    });
}

#[test]
fn a_host_card_keeps_within_the_limit_on_file_sizes() {
    in_own_processes(1, |_| {
        let limit = libc::rlimit { rlim_cur: 256 * MIB as u64, rlim_max: 256 * MIB as u64 };
        // SAFETY: the pointer is to a limit, which holds for this process alone.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
        let pool = host_pool(vmpool::testing::HostCard::new(GIB));
        for mib in (100..250).step_by(7) {
            Stamped::new(pool.stream(), mib * MIB, mib).unwrap().verify();
            pool.trim().unwrap();
        }
        assert!(pool.stream().alloc::<u8>(300 * MIB).unwrap_err().is_out_of_memory());
    });
}
