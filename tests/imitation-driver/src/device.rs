//! Starting the driver, and what its devices say of themselves.

use std::env;
use std::ffi::{c_char, c_int, c_uint};

use vmpool_sys::{self as sys, CUdevice, CUresult};

use crate::backend::{Backend, Code, Outcome};
use crate::driver::{Driver, Out, check_device, device_count, export, require};
use crate::peers::are_linked;
use crate::shared_card::SharedCard;

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: c_uint) -> CUresult {
    if env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|visible| visible.is_empty()) {
        return CUresult::NO_DEVICE;
    }
    Driver::start();
    CUresult::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> CUresult {
    version.set(13_000).map_or(CUresult::INVALID_VALUE, |()| CUresult::SUCCESS)
}

export!(
    fn cuDeviceGetCount(&mut self, count: Out<c_int>) -> Outcome {
        count.set(device_count())
    }

    fn cuDeviceGet(&mut self, device: Out<CUdevice>, ordinal: c_int) -> Outcome {
        check_device(ordinal).and_then(|()| device.set(ordinal))
    }

    fn cuDeviceGetName(&mut self, to: *mut c_char, len: c_int, device: CUdevice) -> Outcome {
        let name = c"Imitation (no GPU)";
        check_device(device)?;
        require(len > name.count_bytes() as c_int, Code::INVALID_VALUE)?;
        // SAFETY: the caller has `len` bytes there, which is enough for the name and its zero.
        unsafe { to.copy_from(name.as_ptr(), name.count_bytes() + 1) };
        Ok(())
    }

    fn cuDeviceTotalMem_v2(&mut self, bytes: Out<usize>, device: CUdevice) -> Outcome {
        check_device(device)?;
        bytes.set(self.card_of(device).memory_info()?.total)
    }

    fn cuDeviceGetUuid_v2(&mut self, uuid: Out<[u8; 16]>, device: CUdevice) -> Outcome {
        check_device(device)?;
        let own = self.card_of(device).card_id()?;
        uuid.set(self.shared(device).map_or(own, SharedCard::id).to_be_bytes())
    }

    fn cuDeviceGetAttribute(
        &mut self,
        value: Out<c_int>,
        which: c_uint,
        device: CUdevice,
    ) -> Outcome {
        check_device(device)?;
        value.set(match which {
            sys::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 100,
            sys::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR => 2048,
            sys::CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY
            | sys::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
            | sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
            | sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
            | sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED => 1,
            _ => 0,
        })
    }

    fn cuDeviceCanAccessPeer(
        &mut self,
        can: Out<c_int>,
        device: CUdevice,
        peer: CUdevice,
    ) -> Outcome {
        check_device(device).and(check_device(peer))?;
        can.set(are_linked(device, peer).into())
    }
);
