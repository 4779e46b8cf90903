//! The driver functions that are replaced, with the CUDA version that gave each this signature. Those
//! that work on a stream are in `stream_exports`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use vmpool_sys::{CUdeviceptr, CUmemAccessDesc, CUmemAllocationProp, CUresult};

use super::hook::{Hook, get_proc_address, hooks};
use super::stream_exports;
use crate::driver::{Context, Device, MemPoolHandle, Stream};
use crate::hooks::mempools::{self, Properties};
use crate::hooks::{allocate, chunks, contexts, free, ipc, peers, queries, streams};

/// A pointer or a handle that is only passed on.
type Opaque = *mut c_void;

pub fn all() -> impl Iterator<Item = &'static Hook> {
    HOOKS.iter().chain(stream_exports::HOOKS)
}

hooks! {
    cuGetProcAddress 11030 (name: *const c_char, to: *mut Opaque, version: c_int, flags: u64)
        => |driver| get_proc_address(all(), name, to, driver);
    cuGetProcAddress_v2 12000
        (name: *const c_char, to: *mut Opaque, version: c_int, flags: u64, status: Opaque)
        => |driver| get_proc_address(all(), name, to, driver);

    // Allocating and freeing.
    cuMemAlloc_v2 3020 (to: *mut CUdeviceptr, len: usize)
        => |driver| allocate::plain(to, len, driver);
    cuMemAllocPitch_v2 3020
        (to: *mut CUdeviceptr, pitch: *mut usize, width: usize, rows: usize, element: c_uint)
        => |driver| allocate::pitched(to, pitch, width, rows, element, driver);
    cuMemFree_v2 3020 (address: CUdeviceptr) => |driver| free::plain(address, driver);

    // Chunks.
    cuMemCreate 10020 (to: *mut u64, len: usize, properties: *const CUmemAllocationProp, flags: u64)
        always |driver| chunks::create(to, len, properties, driver);
    cuMemRelease 10020 (chunk: u64)
        always |driver| chunks::release(chunk, driver) => |driver| driver();
    cuMemMap 10020 (address: CUdeviceptr, len: usize, offset: usize, chunk: u64, flags: u64)
        always |driver| chunks::map(address, chunk, driver) => |driver| driver();
    cuMemUnmap 10020 (address: CUdeviceptr, len: usize)
        always |driver| chunks::unmap(address, len, driver) => |driver| driver();
    cuMemRetainAllocationHandle 11000 (to: *mut u64, address: CUdeviceptr)
        => |driver| chunks::retain(to, address, driver);

    // Questions about memory.
    cuMemGetInfo_v2 3020 (free: *mut usize, total: *mut usize)
        => |driver| queries::memory(free, total, driver);
    cuDeviceTotalMem_v2 3020 (total: *mut usize, device: Device)
        => |driver| queries::total_memory(total, driver);
    cuMemGetAddressRange_v2 3020 (start: *mut CUdeviceptr, len: *mut usize, address: CUdeviceptr)
        => |driver| queries::address_range(start, len, address, driver);
    cuPointerGetAttribute 4000 (to: Opaque, which: c_uint, address: CUdeviceptr)
        => |driver| queries::attribute(to, which, address, driver);
    cuPointerGetAttributes 7000
        (count: c_uint, which: *const c_uint, to: *const Opaque, address: CUdeviceptr)
        => |driver| queries::attributes(count, which, to, address, driver);
    cuPointerSetAttribute 6000 (value: *const u8, which: c_uint, address: CUdeviceptr)
        => |driver| queries::set_attribute(value, which, address, driver);

    // Other processes.
    cuIpcGetMemHandle 4010 (to: *mut ipc::Handle, address: CUdeviceptr)
        => |driver| ipc::get(to, address, driver);
    cuIpcOpenMemHandle 4010 (to: *mut CUdeviceptr, handle: ipc::Handle, flags: c_uint)
        => |driver| ipc::open(to, handle, flags, driver);
    cuIpcOpenMemHandle_v2 11000 (to: *mut CUdeviceptr, handle: ipc::Handle, flags: c_uint)
        => |driver| ipc::open(to, handle, flags, driver);
    cuIpcCloseMemHandle 4010 (address: CUdeviceptr) => |driver| ipc::close(address, driver);

    // The driver's own pools.
    cuMemPoolCreate 11020 (to: *mut MemPoolHandle, properties: *const Properties)
        => |driver| mempools::create(to, properties, driver);
    cuMemPoolDestroy 11020 (mempool: MemPoolHandle)
        => |driver| mempools::destroy(mempool, driver);
    cuMemPoolTrimTo 11020 (mempool: MemPoolHandle, keep: usize)
        => |driver| mempools::trim(mempool, keep, driver);
    cuMemPoolGetAttribute 11020 (mempool: MemPoolHandle, which: c_uint, to: Opaque)
        => |driver| mempools::attribute(mempool, which, to, driver);
    cuMemPoolSetAttribute 11020 (mempool: MemPoolHandle, which: c_uint, value: Opaque)
        => |driver| mempools::set_attribute(mempool, which, value, driver);
    cuCtxSynchronize 2000 () => |driver| mempools::synchronize(driver);
    cuCtxSynchronize_v2 13000 (context: Context) => |driver| mempools::synchronize(driver);
    cuEventSynchronize 2000 (event: Opaque) => |driver| mempools::synchronize(driver);

    // Other devices.
    cuCtxEnablePeerAccess 4000 (owner: Context, flags: c_uint)
        => |driver| peers::enable(owner, driver);
    cuMemPoolSetAccess 11020 (mempool: MemPoolHandle, list: *const CUmemAccessDesc, count: usize)
        => |driver| peers::set_access(mempool, list, count, driver);

    // Contexts.
    cuCtxCreate_v2 3020 (to: *mut Context, flags: c_uint, device: Device)
        => |driver| contexts::create(to, driver);
    cuCtxCreate_v3 11040
        (to: *mut Context, affinities: Opaque, count: c_int, flags: c_uint, device: Device)
        => |driver| contexts::create(to, driver);
    cuCtxCreate_v4 12050 (to: *mut Context, parameters: Opaque, flags: c_uint, device: Device)
        => |driver| contexts::create(to, driver);
    cuCtxDestroy 2000 (context: Context) => |driver| contexts::destroy(context, driver);
    cuCtxDestroy_v2 4000 (context: Context) => |driver| contexts::destroy(context, driver);
    cuCtxAttach 2000 (to: *mut Context, flags: c_uint) => |driver| contexts::attach(to, driver);
    cuCtxDetach 2000 (context: Context) => |driver| contexts::detach(context, driver);
    cuDevicePrimaryCtxRetain 7000 (to: Opaque, device: Device)
        => |driver| contexts::retain(device, driver);
    cuDevicePrimaryCtxRelease 7000 (device: Device) => |driver| contexts::release(device, driver);
    cuDevicePrimaryCtxRelease_v2 11000 (device: Device)
        => |driver| contexts::release(device, driver);
    cuDevicePrimaryCtxReset 7000 (device: Device) => |driver| contexts::reset(device, driver);
    cuDevicePrimaryCtxReset_v2 11000 (device: Device) => |driver| contexts::reset(device, driver);

    // Streams.
    cuStreamDestroy 2000 (stream: Stream) => |driver| streams::destroy(stream, driver);
    cuStreamDestroy_v2 4000 (stream: Stream) => |driver| streams::destroy(stream, driver);

    // Calls that take memory from the card, and so may need what the pool has cached. With no body
    // given, a hook makes its call again after a trim if it was out of memory.
    cuMemAllocManaged 6000 (to: Opaque, len: usize, flags: c_uint);
    cuArrayCreate_v2 3020 (to: Opaque, shape: Opaque);
    cuArray3DCreate_v2 3020 (to: Opaque, shape: Opaque);
    cuMipmappedArrayCreate 5000 (to: Opaque, shape: Opaque, levels: c_uint);
    cuCtxSetLimit 3010 (which: c_uint, value: usize);
    cuStreamCreate 2000 (to: Opaque, flags: c_uint);
    cuStreamCreateWithPriority 5050 (to: Opaque, flags: c_uint, priority: c_int);
    cuModuleLoad 2000 (to: Opaque, path: Opaque);
    cuModuleLoadData 2000 (to: Opaque, image: Opaque);
    cuModuleLoadDataEx 2010
        (to: Opaque, image: Opaque, count: c_uint, options: Opaque, values: Opaque);
    cuModuleLoadFatBinary 2000 (to: Opaque, image: Opaque);
    cuModuleGetFunction 2000 (to: Opaque, module: Opaque, name: Opaque);
    cuLibraryLoadData 12000
        (to: Opaque, image: Opaque, jit_options: Opaque, jit_values: Opaque, jit_count: c_uint,
         options: Opaque, values: Opaque, count: c_uint);
    cuLibraryLoadFromFile 12000
        (to: Opaque, path: Opaque, jit_options: Opaque, jit_values: Opaque, jit_count: c_uint,
         options: Opaque, values: Opaque, count: c_uint);
    cuFuncLoad 12040 (function: Opaque);
    cuLibraryGetModule 12000 (to: Opaque, library: Opaque);
    cuKernelGetFunction 12000 (to: Opaque, kernel: Opaque);
    cuGraphInstantiateWithFlags 11040 (to: Opaque, graph: Opaque, flags: u64);
}
