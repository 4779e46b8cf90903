//! Addresses, chunks and mappings, which need no context.

use std::ffi::c_uint;
use std::slice;

use vmpool_sys::{self as sys, CUmemAccessDesc, CUmemAllocationProp};

use crate::backend::host::Host;
use crate::backend::{Address, Backend, ChunkHandle, Code, Outcome, Purpose};
use crate::driver::{Driver, Out, check_device, device_count, export, lacks, require};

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

export!(
    fn cuMemGetInfo_v2(&mut self, free: Out<usize>, total: Out<usize>) -> Outcome {
        let device = self.current_device()?;
        let memory = self.memory_of(&self.card_of(device))?;
        free.set(memory.free).and(total.set(memory.total))
    }

    fn cuMemGetAllocationGranularity(
        &mut self,
        granule: Out<usize>,
        properties: &CUmemAllocationProp,
        _option: c_uint,
    ) -> Outcome {
        granule.set(self.maker(properties)?.granule())
    }

    fn cuMemAddressReserve(
        &mut self,
        address: Out<Address>,
        len: usize,
        align: usize,
        _hint: Address,
        _flags: u64,
    ) -> Outcome {
        address.set(self.card.reserve(len, align)?)
    }

    fn cuMemAddressFree(&mut self, address: Address, len: usize) -> Outcome {
        self.card.lock().space.unreserve(address, len)
    }

    fn cuMemCreate(
        &mut self,
        chunk: Out<u64>,
        len: usize,
        properties: &CUmemAllocationProp,
        _flags: u64,
    ) -> Outcome {
        let maker = self.maker(properties)?;
        self.check_others_leave(&maker, len)?;
        let handle = maker.create(len, Purpose::General)?.0;
        self.creations += 1;
        if properties.allocFlags.gpuDirectRDMACapable != 0 && lacks("rdma")
            || properties.requestedHandleTypes != 0 && lacks("export")
        {
            self.spoilt.insert(handle);
        }
        chunk.set(handle)
    }

    fn cuMemRelease(&mut self, chunk: u64) -> Outcome {
        self.card.lock().space.release(ChunkHandle(chunk))
    }

    fn cuMemMap(
        &mut self,
        at: Address,
        len: usize,
        offset: usize,
        chunk: u64,
        _flags: u64,
    ) -> Outcome {
        require(offset == 0, Code::NOT_SUPPORTED)?;
        self.card.lock().space.map(at, len, ChunkHandle(chunk))?;
        self.spoilt_at.extend(self.spoilt.contains(&chunk).then_some(at));
        Ok(())
    }

    fn cuMemUnmap(&mut self, address: Address, len: usize) -> Outcome {
        self.spoilt_at.remove(&address);
        self.card.lock().space.unmap(address, len)
    }

    fn cuMemSetAccess(
        &mut self,
        address: Address,
        len: usize,
        grants: *const CUmemAccessDesc,
        count: usize,
    ) -> Outcome {
        // As under WSL2, which refuses such a chunk only here.
        require(!self.spoilt_at.contains(&address), Code::UNKNOWN)?;
        // SAFETY: the caller passes `count` of them.
        let grants = unsafe { slice::from_raw_parts(grants, count) };
        let to_cards = grants.iter().filter(|grant| {
            grant.location.type_ == sys::CU_MEM_LOCATION_TYPE_DEVICE
                && grant.flags == sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        });
        grants.iter().try_for_each(|grant| check_device(grant.location.id))?;
        let devices = to_cards.fold(0, |set, grant| set | 1 << grant.location.id);
        self.card.lock().space.set_access(address, len, devices)
    }
);
