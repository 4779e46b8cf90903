//! The copy kernel, which the host backend lacks.

use super::*;

#[test]
fn a_copy_that_no_kernel_can_do_is_left_to_the_caller() {
    let (pool, lazy) = (create(options()), create(vmpool_options { lazy: true, ..options() }));
    let (pool, lazy) = (pool.unwrap(), lazy.unwrap());
    let [to, from] = [(); 2].map(|()| alloc(&pool, 32 * MIB).unwrap());
    for pool in [Some(&*pool), Some(&*lazy), None] {
        // SAFETY: both blocks are live, and on this stream.
        assert!(!unsafe { vmpool_try_copy(pool, to, from, 32 * MIB, null_mut()) });
    }
    assert_eq!([to, from].map(|block| vmpool_free(block)), [VMPOOL_OK; 2]);
}
