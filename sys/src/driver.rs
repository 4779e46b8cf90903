//! Finds the driver library and the functions in it.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::fmt;
use std::sync::OnceLock;

use libloading::Library;

use crate::result::CUresult;
use crate::types::*;

const LIBRARY: &str = "libcuda.so.1";

/// A driver may lack these. They then give `NOT_SUPPORTED`.
const OPTIONAL: [&str; 9] = [
    "cuCtxGetId",
    "cuCtxRecordEvent",
    "cuCtxWaitEvent",
    "cuKernelGetFunction",
    "cuLibraryGetKernel",
    "cuLibraryLoadData",
    "cuMemExportToShareableHandle",
    "cuMemImportFromShareableHandle",
    "cuStreamGetGreenCtx",
];

/// Why the driver could not be loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadError {
    /// The library is missing or does not open. Holds the system loader's message.
    NoLibrary(String),
    /// The library lacks this function, so it is older than CUDA 12.
    TooOld(&'static str),
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoLibrary(why) => write!(f, "the NVIDIA driver is not installed ({why})"),
            Self::TooOld(symbol) => {
                write!(f, "the NVIDIA driver lacks {symbol}: it must support CUDA 12 or later")
            }
        }
    }
}

impl std::error::Error for LoadError {}

impl Driver {
    /// Loads the driver, once for the process. It does not call `cuInit`.
    pub fn load() -> Result<&'static Self, LoadError> {
        static DRIVER: OnceLock<Result<Driver, LoadError>> = OnceLock::new();
        // Opened outside the cell: a library's constructor may come here with the loader's lock held.
        let loaded = DRIVER.get().unwrap_or_else(|| {
            let opened = Self::open(LIBRARY);
            DRIVER.get_or_init(|| opened)
        });
        loaded.as_ref().map_err(Clone::clone)
    }

    fn open(name: &str) -> Result<Self, LoadError> {
        // SAFETY: the driver's initialisers ask nothing of the program that loads it.
        let library = unsafe { Library::new(name) };
        Self::resolve(library.map_err(|why| LoadError::NoLibrary(why.to_string()))?)
    }
}

/// Declares each function once. A suffix picks the version of the symbol with this signature.
macro_rules! functions {
    ($($name:ident $($suffix:literal)? ($($argument:ident: $type:ty),*);)*) => {
        /// The loaded driver. Each method calls the driver function of the same name.
        pub struct Driver {
            $($name: unsafe extern "C" fn($($type),*) -> CUresult,)*
            _library: Library,
        }

        #[allow(clippy::too_many_arguments)]
        impl Driver {
            fn resolve(library: Library) -> Result<Self, LoadError> {
                Ok(Self {
                    $($name: {
                        let symbol = concat!(stringify!($name) $(, $suffix)?);
                        extern "C" fn missing($(_: $type),*) -> CUresult {
                            CUresult::NOT_SUPPORTED
                        }
                        type Function = unsafe extern "C" fn($($type),*) -> CUresult;
                        // SAFETY: the field's type is the symbol's documented signature, and
                        // the library stays open for as long as the field exists.
                        match unsafe { library.get::<Function>(symbol.as_bytes()) } {
                            Ok(function) => *function,
                            Err(_) if OPTIONAL.contains(&symbol) => missing,
                            Err(_) => return Err(LoadError::TooOld(symbol)),
                        }
                    },)*
                    _library: library,
                })
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), $($suffix,)? "`.")]
                ///
                /// # Safety
                /// The arguments must be valid as the CUDA driver API describes them.
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> CUresult {
                    // SAFETY: the caller vouches for the arguments.
                    unsafe { (self.$name)($($argument),*) }
                }
            )*
        }
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceTotalMem "_v2" (bytes: *mut usize, device: CUdevice);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetUuid "_v2" (uuid: *mut [u8; 16], device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: CUdevice);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, is_active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease "_v2" (device: CUdevice);

    cuCtxCreate "_v2" (context: *mut CUcontext, flags: c_uint, device: CUdevice);
    cuCtxDestroy "_v2" (context: CUcontext);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxSetCurrent(context: CUcontext);
    cuCtxPushCurrent "_v2" (context: CUcontext);
    cuCtxPopCurrent "_v2" (context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxGetId(context: CUcontext, id: *mut u64);
    cuCtxGetLimit(value: *mut usize, limit: c_uint);
    cuCtxSetLimit(limit: c_uint, value: usize);
    cuCtxSynchronize();
    cuCtxRecordEvent(context: CUcontext, event: CUevent);
    cuCtxWaitEvent(context: CUcontext, event: CUevent);

    cuMemGetInfo "_v2" (free: *mut usize, total: *mut usize);
    cuMemGetAllocationGranularity(
        granule: *mut usize, properties: *const CUmemAllocationProp, option: c_uint);
    cuMemAddressReserve(
        address: *mut CUdeviceptr, len: usize, align: usize, hint: CUdeviceptr, flags: u64);
    cuMemAddressFree(address: CUdeviceptr, len: usize);
    cuMemCreate(
        handle: *mut CUmemGenericAllocationHandle, len: usize,
        properties: *const CUmemAllocationProp, flags: u64);
    cuMemRelease(handle: CUmemGenericAllocationHandle);
    cuMemMap(
        address: CUdeviceptr, len: usize, offset: usize,
        handle: CUmemGenericAllocationHandle, flags: u64);
    cuMemUnmap(address: CUdeviceptr, len: usize);
    cuMemSetAccess(address: CUdeviceptr, len: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemExportToShareableHandle(
        shareable: *mut c_void, handle: CUmemGenericAllocationHandle, kind: c_uint, flags: u64);
    cuMemImportFromShareableHandle(
        handle: *mut CUmemGenericAllocationHandle, shareable: *mut c_void, kind: c_uint);
    cuPointerGetAttributes(
        count: c_uint, attributes: *mut c_uint, values: *mut *mut c_void, address: CUdeviceptr);

    cuMemHostRegister "_v2" (start: *mut c_void, len: usize, flags: c_uint);
    cuMemHostUnregister(start: *mut c_void);

    cuMemAlloc "_v2" (address: *mut CUdeviceptr, len: usize);
    cuMemAllocManaged(address: *mut CUdeviceptr, len: usize, flags: c_uint);
    cuMemFree "_v2" (address: CUdeviceptr);
    cuMemPrefetchAsync(address: CUdeviceptr, len: usize, device: CUdevice, stream: CUstream);
    cuMemAllocAsync(address: *mut CUdeviceptr, len: usize, stream: CUstream);
    cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
    cuDeviceGetDefaultMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: c_uint, value: *mut c_void);
    cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: c_uint, value: *mut c_void);
    cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize);

    cuMemcpyHtoDAsync "_v2" (to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream);
    cuMemcpyDtoHAsync "_v2" (to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpyDtoDAsync "_v2" (to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemsetD8Async(to: CUdeviceptr, value: u8, count: usize, stream: CUstream);
    cuMemsetD16Async(to: CUdeviceptr, value: u16, count: usize, stream: CUstream);
    cuMemsetD32Async(to: CUdeviceptr, value: u32, count: usize, stream: CUstream);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy "_v2" (stream: CUstream);
    cuStreamGetId(stream: CUstream, id: *mut u64);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamGetGreenCtx(stream: CUstream, green: *mut *mut c_void);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy "_v2" (event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);

    cuStreamIsCapturing(stream: CUstream, status: *mut c_uint);
    cuStreamGetCaptureInfo "_v2" (
        stream: CUstream, status: *mut c_uint, id: *mut u64, graph: *mut CUgraph,
        dependencies: *mut *const *mut c_void, dependency_count: *mut usize);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuStreamBeginCapture "_v2" (stream: CUstream, mode: c_uint);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuGraphDestroy(graph: CUgraph);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleUnload(module: CUmodule);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLibraryLoadData(
        library: *mut CUlibrary, code: *const c_void,
        jit_options: *mut c_uint, jit_values: *mut *mut c_void, jit_count: c_uint,
        options: *mut c_uint, values: *mut *mut c_void, count: c_uint);
    cuLibraryGetKernel(kernel: *mut CUkernel, library: CUlibrary, name: *const c_char);
    cuKernelGetFunction(function: *mut CUfunction, kernel: CUkernel);
    cuFuncGetAttribute(value: *mut c_int, attribute: c_uint, function: CUfunction);
    cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, arguments: *mut *mut c_void, extra: *mut *mut c_void);
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named() {
        let message = Driver::open("libno-such-driver.so").unwrap_err().to_string();
        assert!(message.contains("not installed") && message.contains("libno-such-driver.so"));
    }

    #[test]
    fn a_library_without_our_functions_is_too_old() {
        assert_eq!(Driver::open("libm.so.6").unwrap_err(), LoadError::TooOld("cuInit"));
    }
}
