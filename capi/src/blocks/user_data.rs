//! A pointer that the caller keeps in a block's entry, so that it needs no table of its own.
//!
//! A process has one such caller for each copy of this library: the PyTorch shim, or `vmpool run`.
//! A block starts with none, and its free forgets the pointer. A closure runs with part of the table
//! locked, so the data that it is shown stays in place meanwhile, and it must not call this library.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use super::table::{BLOCKS, Block, Shard};
use crate::status::PROCESS;

/// This library never reads what it points to.
pub type UserData = NonNull<c_void>;

fn data_of(block: &Block) -> Option<UserData> {
    NonNull::new(ptr::with_exposed_provenance_mut(block.user_data))
}

/// The data at `address`.
#[inline]
pub(crate) fn get(address: usize) -> Option<UserData> {
    let look = |shard: &mut Shard| Some(data_of(&shard.entries.get(address)?.value));
    // SAFETY: `look` uses only the shard that it is given.
    unsafe { BLOCKS.search_quickly(address, look) }?
}

/// Keeps `data` at `address`, in place of any that is there.
///
/// No block need start there: the caller may have cut one up, or have memory from elsewhere. The
/// address then gets an entry of its own until the data is taken. The caller must see to it that no
/// other thread sets the same address at once.
#[inline]
pub fn set(address: usize, data: UserData) {
    let user_data = data.as_ptr().expose_provenance();
    let look =
        |shard: &mut Shard| shard.entries.get(address).map(|it| it.value.user_data = user_data);
    // SAFETY: `look` uses only the shard that it is given.
    if unsafe { BLOCKS.search_quickly(address, look) }.is_none() {
        PROCESS.claim();
        BLOCKS.insert(address, 0, Block { user_data, ..Block::default() });
    }
}

/// Removes the data at `address`, if `is_wanted` agrees. Of two threads that try, one gets it.
pub fn take_if(address: usize, is_wanted: impl Fn(UserData) -> bool) -> Option<UserData> {
    BLOCKS.search(address, |Shard { entries, .. }| {
        let block = &mut entries.get(address)?.value;
        let data = data_of(block).filter(|&data| is_wanted(data));
        if data.is_some() {
            block.user_data = 0;
            if block.buffer.is_none() {
                let entry = entries.remove_if(address, |_| true)?;
                entries.put_spare(entry);
            }
        }
        Some(data)
    })?
}

/// Shows `look` the data of the block that `address` lies in, which must not have been cut up.
pub fn containing<R>(address: usize, look: impl Fn(UserData) -> R) -> Option<R> {
    BLOCKS.search(address, |shard| {
        Some(data_of(&shard.entries.containing(address)?.value).map(&look))
    })?
}

/// Shows `look` all data, in no particular order.
pub fn for_each(mut look: impl FnMut(UserData)) {
    for shard in BLOCKS.lock_each() {
        shard.entries.iter().filter_map(|entry| data_of(&entry.value)).for_each(&mut look);
    }
}
