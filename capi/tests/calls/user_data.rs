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
    let take = |is_wanted| number(vmpool_c::user_data::take_if(start, |_| is_wanted));
    assert_eq!([false, true, true].map(take), [None, Some(1), None]);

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
        let mut list = Vec::new();
        vmpool_c::user_data::for_each(|data| list.push(data.addr().get()));
        [10, 11].map(|data| list.contains(&data))
    };
    set(block, 10);
    set(part, 11);
    assert_eq!((listed(), stats(&pool).live_blocks), ([true, true], 1));

    // SAFETY: the null stream is always valid.
    let recorded = unsafe { vmpool_record_use(part, null_mut()) };
    let size = vmpool_block_size(part, Some(&mut MaybeUninit::uninit()));
    let export = vmpool_export(part, Some(&mut MaybeUninit::uninit()));
    assert_eq!([recorded, size, export, vmpool_free(part)], [VMPOOL_UNKNOWN_POINTER; 4]);
    assert_eq!(forked(|| (!vmpool_is_forked() || vmpool_get_user_data(part).is_some()).into()), 0);

    vmpool_clear_user_data(part);
    assert_eq!((vmpool_get_user_data(part), listed()), (None, [true, false]));
    assert_eq!((vmpool_free(block), listed()), (VMPOOL_OK, [false, false]));
}
