//! The handles of memory pools. No memory is behind them, so each of their figures is zero.

use std::ffi::{c_uint, c_void};

use vmpool_sys::{CUdevice, CUresult};

use crate::backend::Code;
use crate::driver::{Out, check_device, require, serve};

/// A default pool's handle is this plus its device. Other handles start from `CREATED`.
const DEFAULT: usize = 0x3000;
const CREATED: usize = 0x4000;

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetDefaultMemPool(to: Out<usize>, device: CUdevice) -> CUresult {
    serve(|_| check_device(device).and_then(|()| to.set(DEFAULT + device as usize)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetMemPool(to: Out<usize>, device: CUdevice) -> CUresult {
    serve(|driver| {
        check_device(device)?;
        to.set(driver.mempools.get(&device).copied().unwrap_or(DEFAULT + device as usize))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceSetMemPool(device: CUdevice, mempool: usize) -> CUresult {
    serve(|driver| check_device(device).map(|()| _ = driver.mempools.insert(device, mempool)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolCreate(to: Out<usize>, properties: *const c_void) -> CUresult {
    serve(|driver| {
        require(!properties.is_null(), Code::INVALID_VALUE)?;
        to.set(CREATED + driver.fresh_number())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemPoolDestroy(mempool: usize) -> CUresult {
    serve(|driver| {
        driver.mempools.retain(|_, current| *current != mempool);
        require(mempool >= CREATED, Code::INVALID_VALUE)
    })
}

/// It has only the attributes that are counts of bytes.
#[unsafe(no_mangle)]
extern "C" fn cuMemPoolGetAttribute(_mempool: usize, which: c_uint, to: Out<u64>) -> CUresult {
    serve(|_| require((4..=8).contains(&which), Code::NOT_SUPPORTED).and_then(|()| to.set(0)))
}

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
