//! The first GPU, reached through the driver and not through a pool.

use std::ffi::CStr;

use vmpool_cli::error::{Error, Result};
use vmpool_sys::{CUdevice, CUresult, Driver};

/// Calls a driver function, and names it in the error. The call itself is unsafe.
macro_rules! cu {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $crate::card::check(stringify!($name), $driver.$name($($argument),*))
    };
}
pub(crate) use cu;

#[inline]
pub fn check(call: &str, code: CUresult) -> Result<()> {
    match code {
        CUresult::SUCCESS => Ok(()),
        CUresult::OUT_OF_MEMORY => Err(Error::OutOfMemory(format!("{call}: out of memory"))),
        _ => Err(Error::Fault(format!("{call} failed: {code}"))),
    }
}

/// Device 0, whose primary context stays current on this thread until the process ends.
#[derive(Clone, Copy)]
pub struct Card {
    pub driver: &'static Driver,
    pub device: CUdevice,
}

impl Card {
    pub fn open() -> Result<Self> {
        let driver = Driver::load().map_err(|why| Error::Fault(why.to_string()))?;
        let (mut device, mut context) = Default::default();
        // SAFETY: each pointer is to a value of the type that its call writes.
        unsafe {
            cu!(driver, cuInit(0))?;
            cu!(driver, cuDeviceGet(&mut device, 0))?;
            cu!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
            cu!(driver, cuCtxSetCurrent(context))?;
        }
        Ok(Self { driver, device })
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the driver writes at most 255 bytes.
        unsafe { cu!(self.driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// The card's free bytes, by `cuMemGetInfo`.
    pub fn free(self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to a `usize`.
        unsafe { cu!(self.driver, cuMemGetInfo(&mut free, &mut total)) }?;
        Ok(free as u64)
    }

    pub fn synchronize(self) -> Result<()> {
        // SAFETY: takes no argument.
        unsafe { cu!(self.driver, cuCtxSynchronize()) }
    }

    /// Memory from `cuMemAlloc`.
    pub fn allocate(self, bytes: u64) -> Result<Allocation> {
        let mut address = 0;
        // SAFETY: the pointer is to a `CUdeviceptr`.
        unsafe { cu!(self.driver, cuMemAlloc(&mut address, bytes.max(1) as usize)) }?;
        Ok(Allocation { driver: self.driver, address })
    }
}

/// Memory that `cuMemFree` takes back on drop.
pub struct Allocation {
    driver: &'static Driver,
    pub address: u64,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `cuMemAlloc`, and the call waits for work that uses it.
        let _ = unsafe { self.driver.cuMemFree(self.address) };
    }
}
