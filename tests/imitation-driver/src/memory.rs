//! Addresses, chunks and mappings, which need no context.

use std::ffi::c_uint;
use std::slice;

use vmpool_sys::{self as sys, CUmemAccessDesc, CUmemAllocationProp, CUresult};

use crate::backend::host::Host;
use crate::backend::{Address, Backend, ChunkHandle, Code, Outcome, Purpose};
use crate::driver::{Driver, Out, check_device, device_count, require, serve};

impl Driver {
    /// Whether a card can reach `address`. Any other is taken for pageable memory.
    pub fn knows(&self, address: Address) -> bool {
        let space = &self.card.lock().space;
        (0..device_count()).any(|device| space.reach(address, 1, device.unsigned_abs()).is_ok())
    }

    fn maker(&self, properties: &CUmemAllocationProp) -> Outcome<Host> {
        require(properties.type_ == sys::CU_MEM_ALLOCATION_TYPE_PINNED, Code::INVALID_VALUE)?;
        check_device(properties.location.id)?;
        match properties.location.type_ {
            sys::CU_MEM_LOCATION_TYPE_DEVICE => Ok(self.card_of(properties.location.id)),
            sys::CU_MEM_LOCATION_TYPE_HOST_NUMA => Ok(self.pinned.clone()),
            _ => Err(Code::INVALID_VALUE),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> CUresult {
    serve(|driver| {
        let device = driver.current_device()?;
        let memory = driver.card_of(device).memory_info()?;
        free.set(memory.free).and(total.set(memory.total))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(
    granule: Out<usize>,
    properties: &CUmemAllocationProp,
    _option: c_uint,
) -> CUresult {
    serve(|driver| granule.set(driver.maker(properties)?.granule()))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(
    address: Out<Address>,
    len: usize,
    align: usize,
    _hint: Address,
    _flags: u64,
) -> CUresult {
    serve(|driver| address.set(driver.card.reserve(len, align)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: Address, len: usize) -> CUresult {
    serve(|driver| driver.card.lock().space.unreserve(address, len))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(
    chunk: Out<u64>,
    len: usize,
    properties: &CUmemAllocationProp,
    _flags: u64,
) -> CUresult {
    serve(|driver| chunk.set(driver.maker(properties)?.create(len, Purpose::General)?.0))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(chunk: u64) -> CUresult {
    serve(|driver| driver.card.lock().space.release(ChunkHandle(chunk)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(at: Address, len: usize, offset: usize, chunk: u64, _: u64) -> CUresult {
    serve(|driver| {
        require(offset == 0, Code::NOT_SUPPORTED)?;
        driver.card.lock().space.map(at, len, ChunkHandle(chunk))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: Address, len: usize) -> CUresult {
    serve(|driver| driver.card.lock().space.unmap(address, len))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemSetAccess(
    address: Address,
    len: usize,
    grants: *const CUmemAccessDesc,
    count: usize,
) -> CUresult {
    // SAFETY: the caller passes `count` of them.
    let grants = unsafe { slice::from_raw_parts(grants, count) };
    let to_cards = grants.iter().filter(|grant| {
        grant.location.type_ == sys::CU_MEM_LOCATION_TYPE_DEVICE
            && grant.flags == sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    });
    serve(|driver| {
        grants.iter().try_for_each(|grant| check_device(grant.location.id))?;
        let devices = to_cards.fold(0, |set, grant| set | 1 << grant.location.id);
        driver.card.lock().space.set_access(address, len, devices)
    })
}
