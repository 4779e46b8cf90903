//! Vectors that other streams use, while those are held back.

use super::*;

impl Rig {
    fn vector(&self, max_size: usize, size: usize, stream: &Stream) -> vmpool_vector {
        // SAFETY: the tests keep a stream until its vector is destroyed.
        let vector =
            unsafe { vmpool_vector::new(&self.handle, max_size, stream.as_raw()) }.unwrap();
        vector.resize(size).unwrap();
        vector
    }
}

fn use_on(vector: &vmpool_vector, stream: &Stream) -> vmpool_status {
    // SAFETY: the tests keep a stream until its vector is destroyed.
    unsafe { vmpool_vector_use_on(Some(vector), stream.as_raw()) }
}

#[test]
fn a_user_waits_for_the_vectors_stream_and_for_earlier_users() {
    let rig = Rig::new();
    let (own, earlier, user) = (rig.stream(), rig.stream(), rig.stream());
    let vector = rig.vector(LIMIT, MIB, &own);
    assert_eq!(use_on(&vector, &earlier), VMPOOL_OK);
    let gates = [&own, &earlier].map(|stream| rig.card.block(stream).unwrap());
    assert_eq!(use_on(&vector, &user), VMPOOL_OK);
    assert!(gates.iter().all(|gate| gate.is_closed()), "the host does not wait");
    user.synchronize().unwrap();
    assert!(!gates.iter().any(|gate| gate.is_closed()));
    drop(vector);
    rig.assert_empties();
}

#[test]
fn a_second_call_waits_for_the_last_owner_of_new_memory() {
    let rig = Rig::new();
    let (own, user) = (rig.stream(), rig.stream());
    let vector = rig.vector(LIMIT, 2 * MIB, &own);
    assert_eq!(use_on(&vector, &user), VMPOOL_OK);
    let block = rig.alloc(LIMIT - 2 * MIB, &own).unwrap();
    let work_on_block = rig.card.block(&own).unwrap();
    free(block);
    assert_eq!(vmpool_vector_resize(Some(&vector), LIMIT), VMPOOL_OK);
    user.synchronize().unwrap();
    assert!(work_on_block.is_closed(), "the growth has taken memory that is still in use");
    assert_eq!(use_on(&vector, &user), VMPOOL_OK);
    user.synchronize().unwrap();
    assert!(!work_on_block.is_closed());
    drop(vector);
}

#[test]
fn memory_gained_after_a_use_is_not_reused_before_the_users_work() {
    for shrinks in [false, true] {
        let rig = Rig::new();
        let (own, user, taker) = (rig.stream(), rig.stream(), rig.stream());
        let mut vector = Some(rig.vector(LIMIT, 0, &own));
        assert_eq!(use_on(vector.as_ref().unwrap(), &user), VMPOOL_OK);
        assert_eq!(vmpool_vector_resize(vector.as_ref(), LIMIT), VMPOOL_OK);
        let work = rig.card.block(&user).unwrap();
        if shrinks {
            assert_eq!(vmpool_vector_resize(vector.as_ref(), 0), VMPOOL_OK);
            assert_eq!(vmpool_vector_shrink_to_fit(vector.as_ref()), VMPOOL_OK);
        } else {
            vector = None;
        }
        assert!(work.is_closed());
        let block = rig.alloc(LIMIT / 2, &taker).unwrap();
        taker.synchronize().unwrap();
        assert!(!work.is_closed());
        free(block);
        drop(vector);
        rig.assert_empties();
    }
}

#[test]
fn a_capturing_user_is_refused_and_its_capture_goes_on() {
    let rig = Rig::new();
    let (own, user) = (rig.stream(), rig.stream());
    let vector = rig.vector(LIMIT, MIB, &own);
    rig.card.begin_capture(&user).unwrap();
    assert_eq!(use_on(&vector, &user), VMPOOL_CAPTURING);
    rig.card.end_capture(&user).unwrap();
    assert_eq!(use_on(&vector, &user), VMPOOL_OK);
    drop(vector);
    rig.destroy(user);
    rig.assert_empties();
}

#[test]
fn a_vectors_streams_may_be_destroyed_with_it_while_they_are_busy() {
    for size in [1000, 3 * MIB] {
        let rig = Rig::new();
        let (own, user) = (rig.stream(), rig.stream());
        let vector = rig.vector(0, size, &own);
        // SAFETY: the stream outlives the vector.
        assert_eq!(unsafe { vmpool_vector_record_use(Some(&vector), user.as_raw()) }, VMPOOL_OK);
        let gate = rig.card.block(&user).unwrap();
        drop(vector);
        rig.destroy(own);
        rig.destroy(user);
        assert_eq!(rig.try_alloc(LIMIT, rig.program.stream()), Err(VMPOOL_OUT_OF_MEMORY));
        assert!(gate.is_closed());
        rig.assert_empties();
    }
}
