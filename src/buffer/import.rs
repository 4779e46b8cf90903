//! Another process's buffer, mapped into this one.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::slice::DeviceSlice;
use super::view::View;
use super::{read_methods, write_methods};
use crate::alloc::{Stream, StreamUses};
use crate::driver::Address;
use crate::error::Result;
use crate::ipc::{Imported, Imports, Ticket};
use crate::sync::Unpoisoned;

/// The memory of an [exported](crate::DeviceBuffer::export) buffer, made by [`Stream::import`].
///
/// It stays valid even if the exporter drops the buffer or dies, and does not count as held.
///
/// Dropping it waits for all work in the pool's context, unmaps it, and waits until the exporter has
/// taken note. If one of the pool's streams is in a capture or a scope, that is left to the end of
/// the scope, or else to the next such drop or [`trim`](crate::Pool::trim). The wait ruins a capture
/// on any other stream of the context.
pub struct Import<T> {
    address: Address,
    len: usize,
    /// In the heap's list of imports.
    key: usize,
    stream: Stream,
    uses: StreamUses,
    element: PhantomData<T>,
}

impl Stream {
    /// Maps the buffer that `ticket` names, at an address of its own, with no copy. Its copies and
    /// fills are queued on this stream.
    ///
    /// It fails with [`Gone`](crate::ErrorKind::Gone) if the buffer was dropped or its process has
    /// ended, and with [`Io`](crate::ErrorKind::Io) if that is silent for ten seconds.
    ///
    /// # Safety
    /// The result and the exported buffer are the same memory, which neither the borrow checker nor
    /// any stream knows. The caller orders all work on it, in every process, so that nothing reads
    /// or writes what is being written, and nothing changes under code that has borrowed it.
    pub unsafe fn import<T: Pod>(&self, ticket: &Ticket) -> Result<Import<T>> {
        let (stream, shared) = (self.base().clone(), &self.state().shared);
        shared.born.check()?;
        let memory = Imported::new(&shared.device, ticket)?;
        let (block, uses) = (memory.block(), StreamUses::default());
        let view =
            View { address: block.start, stream: &stream, owner: &stream, uses: &uses, tag: None };
        let len = DeviceSlice::<u8>::new(view, block.len).cast::<T>()?.len();

        // No peer is added until the import is in the list.
        let _turn = shared.peers.adding.lock().unpoisoned();
        let peers = shared.peers.list();
        if !peers.is_empty() {
            memory.open_to(&peers)?;
        }
        let key = shared.heap.lock().features.get_mut::<Imports>().add(memory);
        Ok(Import { address: block.start, len, key, stream, uses, element: PhantomData })
    }
}

impl<T> Import<T> {
    fn view(&self) -> View<'_> {
        let Self { address, stream, uses, .. } = self;
        View { address: *address, stream, owner: stream, uses, tag: None }
    }
}

impl<T> Drop for Import<T> {
    fn drop(&mut self) {
        let shared = &self.stream.state().shared;
        if shared.born.is_current() {
            let marks = self.uses.leave();
            shared.heap.lock().features.get_mut::<Imports>().end(self.key, marks);
            Imports::unmap_ended_or_report(&shared.heap);
        }
    }
}

read_methods!(Import<T>, '_);
write_methods!(Import<T>);
