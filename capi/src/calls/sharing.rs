//! Blocks between processes.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use vmpool::{DeviceBuffer, Import, Ticket};

use super::pool::vmpool_pool;
use crate::blocks;
use crate::status::{create, destroy, required, store, vmpool_status};

/// Names an exported block. Send it to the importer by any means. Equal bytes mean the same block.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct vmpool_ticket {
    /// They hold no pointer and no descriptor.
    pub bytes: [u8; 64],
}

/// Keeps another process's block mapped in this one.
pub struct vmpool_import_handle {
    _memory: Import<u8>,
}

/// Stores in `*ticket` what other processes of this user need to import the block, until it is
/// freed. Nothing moves, and asking again gives the same ticket. A failure stores zeros.
///
/// `vmpool_free` does not wait for importers, but the memory is not reused until all are done.
///
/// An importer maps whole chunks, and must reach nothing else in them. So this fails with
/// `VMPOOL_INVALID_ARGUMENT` unless the block has its chunks to itself, as one from
/// `vmpool_alloc_dedicated` always does. What follows the block in its chunk is filled with zeros.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_export(
    block: *mut c_void,
    ticket: Option<&mut MaybeUninit<vmpool_ticket>>,
) -> vmpool_status {
    store_ticket(block, ticket, DeviceBuffer::export)
}

/// As `vmpool_export`, for a block that may share its first and last chunk. The importer's kernels
/// can read and overwrite all else in those chunks: other blocks, and what free memory once held.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_export_with_neighbours(
    block: *mut c_void,
    ticket: Option<&mut MaybeUninit<vmpool_ticket>>,
) -> vmpool_status {
    store_ticket(block, ticket, DeviceBuffer::export_with_neighbours)
}

fn store_ticket(
    block: *mut c_void,
    ticket: Option<&mut MaybeUninit<vmpool_ticket>>,
    export: fn(&DeviceBuffer<u8>) -> vmpool::Result<Ticket>,
) -> vmpool_status {
    store("ticket", ticket, vmpool_ticket { bytes: [0; 64] }, || {
        Ok(vmpool_ticket { bytes: blocks::with_attached_buffer(block.addr(), export)??.to_bytes() })
    })
}

/// Maps the ticket's block for `pool`'s device. Stores the handle that ends this in `*import`, the
/// block's address here in `*address` and, unless `size` is NULL, its size in `*size`. A failure
/// stores NULL and 0. The memory stays valid even if the exporter frees it or dies, and is no block
/// of `pool`: it is not counted, and no call takes its address.
///
/// # Safety
/// The caller orders the work of all processes on the block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn vmpool_import(
    pool: Option<&vmpool_pool>,
    ticket: Option<&vmpool_ticket>,
    import: Option<&mut MaybeUninit<*mut vmpool_import_handle>>,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> vmpool_status {
    let address = address.map(|slot| slot.write(ptr::null_mut()));
    let size = size.map(|slot| slot.write(0));
    create("import", import, || {
        let address = required("address", address)?;
        let ticket = Ticket::from_bytes(&required("ticket", ticket)?.bytes)?;
        // SAFETY: passed on to the caller.
        let memory = unsafe { required("pool", pool)?.open()?.stream().import(&ticket) }?;
        *address = ptr::with_exposed_provenance_mut(memory.address() as usize);
        size.into_iter().for_each(|size| *size = memory.len());
        Ok(vmpool_import_handle { _memory: memory })
    })
}

/// Waits for all work on the pool's device, unmaps the block, and waits until its exporter has taken
/// note. It may come after `vmpool_destroy`. NULL is ignored.
///
/// While a stream that the pool knows is in a capture or a scope, all that is left to the end of
/// the scope, or else to the next close or `vmpool_trim`. The wait ruins a capture on any other
/// stream of the device.
#[unsafe(no_mangle)]
pub extern "C" fn vmpool_import_close(import: Option<Box<vmpool_import_handle>>) {
    destroy(import);
}
