//! The caller's pointer in a block's entry. The table is shared with the other tests, which set none.

use std::ptr::{NonNull, without_provenance_mut};

use super::*;

fn set(address: *mut c_void, data: usize) {
    assert_eq!(vmpool_set_user_data(address, without_provenance_mut(data)), VMPOOL_OK);
}

fn number(data: Option<NonNull<c_void>>) -> Option<usize> {
    data.map(|data| data.addr().get())
}

#[test]
fn it_is_found_from_any_thread_until_it_is_taken_or_the_block_is_freed() {
    let pool = create(options()).unwrap();
    let block = alloc(&pool, 1000).unwrap();
    assert_eq!(vmpool_get_user_data(block), None);
    set(block, 1);
    let start = block.addr();
    let at = move |offset| number(vmpool_c::user_data::containing(start + offset, |data| data));
    let found = thread::spawn(move || [0, 999, 1000].map(at)).join().unwrap();
    assert_eq!(found, [Some(1), Some(1), None]);
    assert_eq!(vmpool_c::user_data::take_if(start, |_| false), None);
    assert_eq!([(); 2].map(|()| number(vmpool_take_user_data(block))), [Some(1), None]);

    set(block, 2);
    assert_eq!((vmpool_free(block), at(1)), (VMPOOL_OK, None));
    assert_eq!((alloc(&pool, 1000), vmpool_get_user_data(block)), (Ok(block), None));
    assert_eq!(vmpool_free(block), VMPOOL_OK);
}

#[test]
fn an_address_that_has_only_user_data_is_no_block() {
    let pool = create(options()).unwrap();
    let block = alloc(&pool, 4096).unwrap();
    let part = block.wrapping_byte_add(512);
    let listed = || {
        let mut list = [NonNull::dangling(); 8];
        // SAFETY: the list has that much room.
        let count = unsafe { vmpool_list_user_data(list.as_mut_ptr(), list.len()) };
        [10, 11].map(|data| list[..count].iter().any(|it| it.addr().get() == data))
    };
    set(block, 10);
    set(part, 11);
    assert_eq!((listed(), stats(&pool).live_blocks), ([true, true], 1));

    // SAFETY: the null stream is always valid.
    let recorded = unsafe { vmpool_record_use(part, null_mut()) };
    let size = vmpool_block_size(part, Some(&mut MaybeUninit::uninit()));
    let export = vmpool_export(part, Some(&mut MaybeUninit::uninit()));
    assert_eq!([recorded, size, export, vmpool_free(part)], [VMPOOL_UNKNOWN_POINTER; 4]);
    assert_eq!(forked(|| i32::from(!vmpool_is_forked() || listed() != [false; 2])), 0);

    assert_eq!((number(vmpool_take_user_data(part)), listed()), (Some(11), [true, false]));
    assert_eq!((vmpool_free(block), listed()), (VMPOOL_OK, [false, false]));
}
