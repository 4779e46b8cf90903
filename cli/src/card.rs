//! A GPU, reached through the driver and not through a pool.

use std::ffi::{CStr, c_int, c_uint};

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

/// A device. Calls that touch memory need the context that [`Card::open`] makes current.
#[derive(Clone, Copy)]
pub struct Card {
    pub driver: &'static Driver,
    pub device: CUdevice,
}

impl Card {
    /// Starts the driver and finds the device, but makes no context.
    pub fn find(ordinal: u32) -> Result<Self> {
        let driver = Driver::load().map_err(|why| Error::Fault(why.to_string()))?;
        let mut device = 0;
        // SAFETY: the pointer is to a `CUdevice`.
        unsafe {
            cu!(driver, cuInit(0))?;
            cu!(driver, cuDeviceGet(&mut device, ordinal as c_int))?;
        }
        Ok(Self { driver, device })
    }

    /// Device 0, whose primary context stays current on this thread until the process ends.
    pub fn open() -> Result<Self> {
        let (card, mut context) = (Self::find(0)?, Default::default());
        // SAFETY: the pointer is to a `CUcontext`, which the first call fills in.
        unsafe {
            cu!(card.driver, cuDevicePrimaryCtxRetain(&mut context, card.device))?;
            cu!(card.driver, cuCtxSetCurrent(context))?;
        }
        Ok(card)
    }

    pub fn attribute(self, which: c_uint) -> Result<c_int> {
        let mut value = 0;
        // SAFETY: the pointer is to an `int`.
        unsafe { cu!(self.driver, cuDeviceGetAttribute(&mut value, which, self.device)) }?;
        Ok(value)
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
