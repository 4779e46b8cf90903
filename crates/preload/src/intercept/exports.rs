//! Every driver function that is replaced, with the CUDA version that gave it this signature.
//!
//! A program built with `--default-stream per-thread` calls the `_ptsz` functions, whose null
//! stream is the thread's own.

use std::ffi::{c_char, c_int, c_uint, c_void};

use vmpool_sys::{CUdeviceptr, CUmemAccessDesc, CUresult};

use super::hook::{Hook, get_proc_address, hooks};
use crate::driver::{Context, Device, MemPoolHandle, Stream};
use crate::hooks::mempools::{self, Properties};
use crate::hooks::{allocate, contexts, free, peers, queries, streams};

/// A pointer or a handle that is only passed on.
type Opaque = *mut c_void;

hooks! {
    cuGetProcAddress 11030 (name: *const c_char, to: *mut Opaque, version: c_int, flags: u64)
        => |driver| get_proc_address(HOOKS, name, to, driver);
    cuGetProcAddress_v2 12000
        (name: *const c_char, to: *mut Opaque, version: c_int, flags: u64, status: Opaque)
        => |driver| get_proc_address(HOOKS, name, to, driver);

    // Allocating and freeing.
    cuMemAlloc_v2 3020 (to: *mut CUdeviceptr, len: usize)
        => |driver| allocate::plain(to, len, driver);
    cuMemAllocPitch_v2 3020
        (to: *mut CUdeviceptr, pitch: *mut usize, width: usize, rows: usize, element: c_uint)
        => |driver| allocate::pitched(to, pitch, width, rows, element, driver);
    cuMemAllocAsync 11020 (to: *mut CUdeviceptr, len: usize, on: Stream)
        => |driver| allocate::ordered(to, len, None, on.or_legacy(), driver);
    cuMemAllocAsync_ptsz 11020 (to: *mut CUdeviceptr, len: usize, on: Stream)
        => |driver| allocate::ordered(to, len, None, on.or_per_thread(), driver);
    cuMemAllocFromPoolAsync 11020
        (to: *mut CUdeviceptr, len: usize, from: MemPoolHandle, on: Stream)
        => |driver| allocate::ordered(to, len, Some(from), on.or_legacy(), driver);
    cuMemAllocFromPoolAsync_ptsz 11020
        (to: *mut CUdeviceptr, len: usize, from: MemPoolHandle, on: Stream)
        => |driver| allocate::ordered(to, len, Some(from), on.or_per_thread(), driver);
    cuMemFree_v2 3020 (address: CUdeviceptr) => |driver| free::plain(address, driver);
    cuMemFreeAsync 11020 (address: CUdeviceptr, on: Stream)
        => |driver| free::ordered(address, on.or_legacy(), driver);
    cuMemFreeAsync_ptsz 11020 (address: CUdeviceptr, on: Stream)
        => |driver| free::ordered(address, on.or_per_thread(), driver);

    // Questions about memory.
    cuMemGetInfo_v2 3020 (free: *mut usize, total: *mut usize)
        => |driver| queries::free_memory(free, driver);
    cuMemGetAddressRange_v2 3020 (start: *mut CUdeviceptr, len: *mut usize, address: CUdeviceptr)
        => |driver| queries::address_range(start, len, address, driver);
    cuPointerGetAttribute 4000 (to: Opaque, which: c_uint, address: CUdeviceptr)
        => |driver| queries::attribute(to, which, address, driver);
    cuPointerGetAttributes 7000
        (count: c_uint, which: *const c_uint, to: *const Opaque, address: CUdeviceptr)
        => |driver| queries::attributes(count, which, to, address, driver);
    cuPointerSetAttribute 6000 (value: Opaque, which: c_uint, address: CUdeviceptr)
        => |driver| queries::set_attribute(address, driver);
    cuIpcGetMemHandle 4010 (to: Opaque, address: CUdeviceptr)
        => |driver| queries::ipc_handle(address, driver);
    cuMemRetainAllocationHandle 11000 (to: Opaque, address: CUdeviceptr)
        => |driver| queries::chunk_handle(address, driver);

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
        => |driver| mempools::set_attribute(mempool, which, driver);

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

    // Streams and captures.
    cuStreamDestroy 2000 (stream: Stream) => |driver| streams::destroy(stream, driver);
    cuStreamDestroy_v2 4000 (stream: Stream) => |driver| streams::destroy(stream, driver);
    cuStreamBeginCapture_v2 10010 (on: Stream, mode: c_uint)
        => |driver| streams::begin_capture(on.or_legacy(), driver);
    cuStreamBeginCapture_v2_ptsz 10010 (on: Stream, mode: c_uint)
        => |driver| streams::begin_capture(on.or_per_thread(), driver);
    cuStreamBeginCaptureToGraph 12030
        (on: Stream, graph: Opaque, nodes: Opaque, edges: Opaque, count: usize, mode: c_uint)
        => |driver| streams::begin_capture(on.or_legacy(), driver);
    cuStreamBeginCaptureToGraph_ptsz 12030
        (on: Stream, graph: Opaque, nodes: Opaque, edges: Opaque, count: usize, mode: c_uint)
        => |driver| streams::begin_capture(on.or_per_thread(), driver);
    cuStreamEndCapture 10000 (on: Stream, to: Opaque)
        => |driver| streams::end_capture(on.or_legacy(), driver);
    cuStreamEndCapture_ptsz 10000 (on: Stream, to: Opaque)
        => |driver| streams::end_capture(on.or_per_thread(), driver);

    // Calls that take memory from the card, and so may need what the pool has cached. With no body
    // given, a hook makes its call again after a trim if it was out of memory.
    cuMemAllocManaged 6000 (to: Opaque, len: usize, flags: c_uint);
    cuMemCreate 10020 (to: Opaque, len: usize, properties: Opaque, flags: u64);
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
    cuGraphInstantiateWithParams 12000 (to: Opaque, graph: Opaque, parameters: Opaque);
    cuGraphInstantiateWithParams_ptsz 12000 (to: Opaque, graph: Opaque, parameters: Opaque);
    cuGraphUpload 11010 (graph: Opaque, on: Stream);
    cuGraphUpload_ptsz 11010 (graph: Opaque, on: Stream);
    cuGraphLaunch 10000 (graph: Opaque, on: Stream);
    cuGraphLaunch_ptsz 10000 (graph: Opaque, on: Stream);

    // A first launch loads the kernel's code, and may enlarge every thread's stack.
    cuLaunchKernel 4000
        (kernel: Opaque, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint,
         z: c_uint, shared: c_uint, on: Stream, arguments: Opaque, extra: Opaque);
    cuLaunchKernel_ptsz 7000
        (kernel: Opaque, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint,
         z: c_uint, shared: c_uint, on: Stream, arguments: Opaque, extra: Opaque);
    cuLaunchKernelEx 11060 (config: Opaque, kernel: Opaque, arguments: Opaque, extra: Opaque);
    cuLaunchKernelEx_ptsz 11060 (config: Opaque, kernel: Opaque, arguments: Opaque, extra: Opaque);
    cuLaunchCooperativeKernel 9000
        (kernel: Opaque, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint,
         z: c_uint, shared: c_uint, on: Stream, arguments: Opaque);
    cuLaunchCooperativeKernel_ptsz 9000
        (kernel: Opaque, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint,
         z: c_uint, shared: c_uint, on: Stream, arguments: Opaque);
}
