//! What the driver tells of an address. Of mapped memory it describes the granule, which like a real
//! driver's chunk says nothing of the blocks in it.

use std::ffi::{c_uint, c_void};

use vmpool_sys::{self as sys};

use crate::backend::{Address, Backend, Code, Outcome};
use crate::driver::{Driver, Out, export, require};

const CONTEXT: c_uint = sys::CU_POINTER_ATTRIBUTE_CONTEXT;
const MEMORY_TYPE: c_uint = sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
const SYNC_MEMOPS: c_uint = 6;
const BUFFER_ID: c_uint = 7;
const IS_MANAGED: c_uint = sys::CU_POINTER_ATTRIBUTE_IS_MANAGED;
const DEVICE_ORDINAL: c_uint = sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
const RANGE_START: c_uint = 11;
const RANGE_SIZE: c_uint = 12;
const ALLOWED_HANDLE_TYPES: c_uint = 14;
const MEMPOOL: c_uint = 17;

#[repr(C)]
struct IpcHandle([u8; 64]);

impl Driver {
    fn range_around(&self, address: Address) -> Option<(Address, usize)> {
        let granule = self.card.granule();
        let mapped = || self.knows(address).then_some((address - address % granule, granule));
        self.allocation_around(address).map(|(start, it)| (start, it.len)).or_else(mapped)
    }

    /// It calls all that is mapped plain memory of device 0, and gives zeros for an unknown address.
    ///
    /// # Safety
    /// `to` has room for the attribute.
    unsafe fn describe(&self, to: *mut c_void, which: c_uint, address: Address) -> Outcome {
        let (start, len) = self.range_around(address).unwrap_or_default();
        let allocation = self.allocation_around(address).map(|(_, it)| it);
        let word = match which {
            MEMORY_TYPE | SYNC_MEMOPS | IS_MANAGED | DEVICE_ORDINAL => {
                let is_set = which == MEMORY_TYPE && len > 0;
                let value = if is_set { sys::CU_MEMORYTYPE_DEVICE } else { 0 };
                // SAFETY: passed on to the caller. These have 32 bits.
                unsafe { to.cast::<c_uint>().write(value) };
                return Ok(());
            }
            CONTEXT => allocation.and_then(|it| it.context).unwrap_or(0),
            BUFFER_ID | RANGE_START => start,
            RANGE_SIZE => len,
            ALLOWED_HANDLE_TYPES => usize::from(len > 0 && allocation.is_none()),
            MEMPOOL => 0,
            _ => return Err(Code::NOT_SUPPORTED),
        };
        // SAFETY: passed on to the caller. The others have 64 bits.
        unsafe { to.cast::<usize>().write(word) };
        Ok(())
    }
}

export!(
    fn cuPointerGetAttributes(
        &mut self,
        count: c_uint,
        which: *const c_uint,
        to: *const *mut c_void,
        address: Address,
    ) -> Outcome {
        // SAFETY: the caller passes `count` attributes, and room for each.
        (0..count as usize)
            .try_for_each(|n| unsafe { self.describe(*to.add(n), *which.add(n), address) })
    }

    fn cuPointerGetAttribute(&mut self, to: *mut c_void, which: c_uint, at: Address) -> Outcome {
        require(!to.is_null() && self.knows(at), Code::INVALID_VALUE)?;
        // SAFETY: the caller has room for the attribute.
        unsafe { self.describe(to, which, at) }
    }

    fn cuPointerSetAttribute(
        &mut self,
        _value: *const c_void,
        _which: c_uint,
        at: Address,
    ) -> Outcome {
        require(self.knows(at), Code::INVALID_VALUE)?;
        require(self.allocation_around(at).is_some(), Code::NOT_SUPPORTED)
    }

    fn cuMemGetAddressRange_v2(
        &mut self,
        start: Out<Address>,
        len: Out<usize>,
        at: Address,
    ) -> Outcome {
        let range = self.range_around(at).ok_or(Code::INVALID_VALUE)?;
        start.set_if_wanted(range.0);
        len.set_if_wanted(range.1);
        Ok(())
    }

    /// No process can open the handle.
    fn cuIpcGetMemHandle(&mut self, to: Out<IpcHandle>, at: Address) -> Outcome {
        self.allocation_around(at)
            .ok_or(Code::INVALID_VALUE)
            .and_then(|_| to.set(IpcHandle([0; 64])))
    }

    fn cuIpcOpenMemHandle_v2(
        &mut self,
        _to: Out<Address>,
        _handle: IpcHandle,
        _flags: c_uint,
    ) -> Outcome {
        self.current().and(Err(Code::INVALID_VALUE))
    }

    fn cuIpcCloseMemHandle(&mut self, _at: Address) -> Outcome {
        Err(Code::INVALID_VALUE)
    }

    /// No call accepts the handle.
    fn cuMemRetainAllocationHandle(&mut self, to: Out<u64>, at: Address) -> Outcome {
        require(self.knows(at) && self.allocation_around(at).is_none(), Code::INVALID_VALUE)?;
        to.set(0)
    }
);
