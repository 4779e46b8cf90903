//! The handles of memory pools. No memory is behind them, so each of their figures is zero.

use std::ffi::{c_uint, c_void};

use vmpool_sys::{CUdevice, CUresult};

use crate::backend::{Code, Outcome};
use crate::driver::{Driver, Out, check_device, export, require, serve};

/// A default pool's handle is this plus its device. Other handles start from `CREATED`.
const DEFAULT: usize = 0x3000;
const CREATED: usize = 0x4000;

/// With no memory there is nothing for these to change.
macro_rules! check_the_handle {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(mempool: usize) -> CUresult {
            serve(|_| require(mempool >= DEFAULT, Code::INVALID_VALUE))
        }
    )*};
}

check_the_handle!(cuMemPoolSetAttribute cuMemPoolSetAccess cuMemPoolTrimTo);

export!(
    fn cuDeviceGetDefaultMemPool(&mut self, to: Out<usize>, device: CUdevice) -> Outcome {
        check_device(device).and_then(|()| to.set(DEFAULT + device as usize))
    }

    fn cuDeviceGetMemPool(&mut self, to: Out<usize>, device: CUdevice) -> Outcome {
        check_device(device)?;
        to.set(self.mempools.get(&device).copied().unwrap_or(DEFAULT + device as usize))
    }

    fn cuDeviceSetMemPool(&mut self, device: CUdevice, mempool: usize) -> Outcome {
        check_device(device).map(|()| _ = self.mempools.insert(device, mempool))
    }

    fn cuMemPoolCreate(&mut self, to: Out<usize>, properties: *const c_void) -> Outcome {
        require(!properties.is_null(), Code::INVALID_VALUE)?;
        to.set(CREATED + self.fresh_number())
    }

    fn cuMemPoolDestroy(&mut self, mempool: usize) -> Outcome {
        self.mempools.retain(|_, current| *current != mempool);
        require(mempool >= CREATED, Code::INVALID_VALUE)
    }

    /// It has only the attributes that are counts of bytes.
    fn cuMemPoolGetAttribute(&mut self, _mempool: usize, which: c_uint, to: Out<u64>) -> Outcome {
        require((4..=8).contains(&which), Code::NOT_SUPPORTED).and_then(|()| to.set(0))
    }
);
