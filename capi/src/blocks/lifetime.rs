//! Allocating and freeing.
//!
//! The pool may block, so it is never called from inside a shard of the table. Each call enters the
//! shard once before the pool's work and once after, and has the block's entry to itself in between.

use std::ffi::c_void;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use vmpool::{DeviceBuffer, Stream};

use super::queries::with_attached_buffer;
use super::stream_counts::Key;
use super::table::{BLOCKS, Block, Entry, OwnShard, Shard, unknown};
use crate::status::{Failure, Outcome};
use crate::streams::{Adopted, StreamRef, Streams, handle_of};

/// An entry that is out of the table, and the stream that counts it. The count keeps that stream
/// valid until the entry is recycled.
pub(super) type Reserved = (&'static mut Entry, NonNull<Adopted>);

/// Enters a block of `size` bytes that `take` allocates, and returns its address. With no bytes
/// it only checks the stream, and returns zero.
///
/// # Safety
/// `raw` must be null, or a stream that stays valid until the block is freed.
#[inline(always)]
pub(crate) unsafe fn allocate(
    streams: &Arc<Streams>,
    raw: *mut c_void,
    size: usize,
    take: impl FnOnce(&Stream, usize) -> vmpool::Result<DeviceBuffer<u8>>,
) -> Outcome<usize> {
    if size == 0 {
        // SAFETY: the reference ends here.
        return unsafe { streams.acquire(raw) }.map(|_| 0);
    }
    let own = BLOCKS.own();
    let reserved = match reserve_warm(own.as_ref(), streams, raw, |_| true) {
        Some(reserved) => reserved,
        // SAFETY: passed on to the caller.
        None => unsafe { reserve_cold(streams, raw) }?,
    };
    fill(own, streams, reserved, size, take)
}

/// Gives a reserved entry the block that `take` allocates, and enters it.
#[inline(always)]
pub(super) fn fill(
    own: Option<OwnShard>,
    streams: &Streams,
    (entry, stream): Reserved,
    size: usize,
    take: impl FnOnce(&Stream, usize) -> vmpool::Result<DeviceBuffer<u8>>,
) -> Outcome<usize> {
    entry.size = size;
    // SAFETY: the entry is counted.
    let stream = unsafe { stream.as_ref() };
    let buffer = match stream.with_tag(
        #[inline(always)]
        |stream| take(stream, size),
    ) {
        Ok(buffer) => buffer,
        Err(error) => return Err(cancel(entry, error)),
    };
    let address = buffer.address() as usize;
    (entry.address, entry.value.user_data) = (address, 0);
    // A spare entry has no buffer, and this saves the test for one to drop.
    mem::forget(entry.value.buffer.replace(buffer));
    enter_again(own, entry, move |shard, entry| {
        streams.pool.usage.add(entry.shard(), entry.size);
        shard.entries.insert(entry);
    });
    Ok(address)
}

/// Frees the block at `address`, in the order of its own stream.
#[inline(always)]
pub(crate) fn free(address: usize) -> Outcome {
    let Some((own, (entry, _))) = take_out(address, |block| !block.is_detached) else {
        return Err(refusal(address));
    };
    release(own, entry);
    Ok(())
}

/// Takes the block at `address` out of the table, if it `suits`. Of two threads that try, one finds it.
#[inline(always)]
pub(super) fn take_out(
    address: usize,
    suits: impl Fn(&Block) -> bool + Copy,
) -> Option<(Option<OwnShard>, Reserved)> {
    let own = BLOCKS.own();
    // SAFETY: nothing that runs inside a shard enters one.
    let shard = own.as_ref().and_then(|own| unsafe { own.enter() });
    match shard.and_then(|mut shard| remove(&mut shard, address, suits)) {
        Some(taken) => Some((own, taken)),
        None => Some((None, remove_cold(address, suits)?)),
    }
}

/// Undoes [`take_out`].
#[cold]
pub(super) fn put_back(entry: &'static mut Entry) {
    enter_again(None, entry, |shard, entry| shard.entries.insert(entry));
}

/// Frees a block that has been taken out.
#[inline(always)]
pub(super) fn release(own: Option<OwnShard>, entry: &'static mut Entry) {
    // The buffer goes first: a stream may rest only once the pool has taken note of the free.
    entry.value.buffer = None;
    if !entry.value.recorded_streams.is_empty() {
        drop_recorded_streams(entry);
    }
    drop(enter_again(own, entry, finish_free));
}

/// Drops the references that shards have kept to a stream only because it was retained.
pub(crate) fn forget_released(stream: &StreamRef) {
    for mut shard in BLOCKS.lock_each() {
        // It is not the last reference, since the caller has one.
        shard.local.find(Key::of(stream)).and_then(|(_, count)| count.take_needless_stream());
    }
}

/// Keeps new blocks off the streams that the pool has had so far.
pub(crate) fn forget_streams(streams: &Arc<Streams>) {
    // The references are dropped once no shard is locked.
    let needless = BLOCKS.lock_each().flat_map(|mut shard| shard.local.forget(streams));
    drop(Vec::from_iter(needless));
}

/// As [`reserve`], in this thread's shard if that takes no lock.
#[inline(always)]
pub(super) fn reserve_warm(
    own: Option<&OwnShard>,
    streams: &Arc<Streams>,
    raw: *mut c_void,
    suits: impl FnOnce(&Adopted) -> bool,
) -> Option<Reserved> {
    // SAFETY: nothing that runs inside a shard enters one.
    let mut shard = unsafe { own?.enter() }?;
    reserve(&mut shard, Key::new(streams, handle_of(raw)), suits)
}

/// `None` unless the shard has a reference to that stream which `suits`, and a spare entry.
#[inline(always)]
fn reserve(shard: &mut Shard, key: Key, suits: impl FnOnce(&Adopted) -> bool) -> Option<Reserved> {
    let (index, count) = shard.local.find(key)?;
    let stream = NonNull::from(count.stream.as_deref().filter(|it| suits(it))?);
    let entry = shard.entries.take_spare()?;
    count.blocks += 1;
    (entry.value.counted_in, entry.value.is_detached) = (index, false);
    Some((entry, stream))
}

#[inline(always)]
fn remove(
    Shard { entries, local }: &mut Shard,
    address: usize,
    suits: impl Fn(&Block) -> bool,
) -> Option<Reserved> {
    let entry = entries.remove_if(address, |block| block.buffer.is_some() && suits(block))?;
    let stream = local.all[entry.value.counted_in].stream.as_deref();
    Some((entry, stream.expect("a count with blocks has its stream").into()))
}

#[inline(always)]
fn finish_free(shard: &mut Shard, entry: &'static mut Entry) -> Option<StreamRef> {
    let stream = shard.local.all[entry.value.counted_in].stream.as_ref()?;
    stream.streams().pool.usage.remove(entry.shard(), entry.size);
    recycle(shard, entry)
}

/// Undoes [`reserve`]. Returns the shard's reference to the stream if nothing needs it now, to be
/// dropped outside the shard.
#[inline(always)]
fn recycle(shard: &mut Shard, entry: &'static mut Entry) -> Option<StreamRef> {
    let count = &mut shard.local.all[entry.value.counted_in];
    count.blocks -= 1;
    shard.entries.put_spare(entry);
    count.take_needless_stream()
}

/// Runs `step` in the shard of `entry`, which is `own` if there is one.
#[inline(always)]
fn enter_again<R>(
    own: Option<OwnShard>,
    entry: &'static mut Entry,
    step: impl FnOnce(&mut Shard, &'static mut Entry) -> R,
) -> R {
    #[cold]
    #[inline(never)]
    fn under_lock<R>(
        entry: &'static mut Entry,
        step: impl FnOnce(&mut Shard, &'static mut Entry) -> R,
    ) -> R {
        step(&mut BLOCKS.lock(entry.shard()), entry)
    }
    if let Some(own) = &own
        // SAFETY: nothing that runs inside a shard enters one.
        && let Some(mut shard) = unsafe { own.enter() }
    {
        return step(&mut shard, entry);
    }
    under_lock(entry, step)
}

/// For a thread that must lock its shard, or a shard with no spare entry or no reference to the
/// stream.
///
/// # Safety
/// As for [`allocate`].
#[cold]
#[inline(never)]
pub(super) unsafe fn reserve_cold(streams: &Arc<Streams>, raw: *mut c_void) -> Outcome<Reserved> {
    // From here on a forked child knows to keep out of the table.
    streams.pool.open()?;
    let key = Key::new(streams, handle_of(raw));
    let mut shard = BLOCKS.lock_to_insert();
    if let Some(reserved) = reserve(&mut shard, key, |_| true) {
        return Ok(reserved);
    }
    let last_used = shard.local.find(key).and_then(|(_, count)| count.last_used.upgrade());
    drop(shard);
    // SAFETY: the shard keeps the reference only while it has a block or the stream is retained.
    let stream = unsafe {
        let again = last_used.map(|adopted| adopted.acquire()).transpose()?.flatten();
        again.map_or_else(|| streams.acquire(raw), Ok)?
    };
    let mut shard = BLOCKS.lock_to_insert();
    let count = shard.local.remember(&stream);
    // In place of any reference that another thread gave meanwhile.
    count.stream = Some(stream);
    Ok(reserve(&mut shard, key, |_| true).expect("the shard has just been given all that it needs"))
}

#[cold]
#[inline(never)]
fn cancel(entry: &'static mut Entry, error: vmpool::Error) -> Failure {
    drop(enter_again(None, entry, recycle));
    error.into()
}

#[cold]
#[inline(never)]
fn refusal(address: usize) -> Failure {
    with_attached_buffer(address, |_| ()).err().unwrap_or_else(|| unknown(address))
}

#[cold]
#[inline(never)]
fn remove_cold(address: usize, suits: impl Fn(&Block) -> bool + Copy) -> Option<Reserved> {
    // SAFETY: `remove` uses only the shard that it is given.
    unsafe { BLOCKS.search_quickly(address, |shard| remove(shard, address, suits)) }
}

#[cold]
#[inline(never)]
fn drop_recorded_streams(entry: &mut Entry) {
    entry.value.recorded_streams.clear();
}
