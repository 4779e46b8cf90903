//! The driver functions that are replaced and work on a stream. Each has two forms, which differ in
//! what the null stream is, and each form has the CUDA version that gave it this signature.

use std::ffi::{c_uint, c_void};

use vmpool_sys::{CUdeviceptr as Address, CUresult};

use super::hook::{Hook, stream_hooks};
use crate::driver::{Context, MemPoolHandle, Stream};
use crate::hooks::shortage::retry;
use crate::hooks::transfers::On::{Async, Sync};
use crate::hooks::transfers::{
    Cuboid, Extent, Rectangle, copy, cuboid, one_sided, peer_copy, rectangle,
};
use crate::hooks::{allocate, free, mempools, streams};

/// A pointer or a handle that is only passed on.
type Opaque = *mut c_void;

stream_hooks! {
    // Allocating and freeing.
    cuMemAllocAsync 11020, cuMemAllocAsync_ptsz 11020 (to: *mut Address, len: usize, on: Stream)
        => |driver, null| allocate::ordered(to, len, None, on.or(null), driver);
    cuMemAllocFromPoolAsync 11020, cuMemAllocFromPoolAsync_ptsz 11020
        (to: *mut Address, len: usize, from: MemPoolHandle, on: Stream)
        => |driver, null| allocate::ordered(to, len, Some(from), on.or(null), driver);
    cuMemFreeAsync 11020, cuMemFreeAsync_ptsz 11020 (address: Address, on: Stream)
        => |driver, null| free::ordered(address, on.or(null), driver);
    cuStreamSynchronize 2000, cuStreamSynchronize_ptsz 7000 (on: Stream)
        => |driver, _| mempools::synchronize(driver);

    // Captures.
    cuStreamBeginCapture_v2 10010, cuStreamBeginCapture_v2_ptsz 10010 (on: Stream, mode: c_uint)
        => |driver, null| streams::begin_capture(on.or(null), driver);
    cuStreamBeginCaptureToGraph 12030, cuStreamBeginCaptureToGraph_ptsz 12030
        (on: Stream, graph: Opaque, nodes: Opaque, edges: Opaque, count: usize, mode: c_uint)
        => |driver, null| streams::begin_capture(on.or(null), driver);
    cuStreamBeginRecaptureToGraph 13030, cuStreamBeginRecaptureToGraph_ptsz 13030
        (on: Stream, mode: c_uint, graph: Opaque, callback: Opaque, data: Opaque)
        => |driver, null| streams::begin_capture(on.or(null), driver);
    cuStreamEndCapture 10000, cuStreamEndCapture_ptsz 10000 (on: Stream, to: Opaque)
        => |driver, null| streams::end_capture(on.or(null), driver);

    // Copies.
    cuMemcpy 4000, cuMemcpy_ptds 7000 (to: Address, from: Address, len: usize)
        => |driver, null| copy([to, from], len, Sync(null), driver);
    cuMemcpyAsync 4000, cuMemcpyAsync_ptsz 7000 (to: Address, from: Address, len: usize, on: Stream)
        => |driver, null| copy([to, from], len, Async(on.or(null)), driver);
    cuMemcpyDtoD_v2 3020, cuMemcpyDtoD_v2_ptds 7000 (to: Address, from: Address, len: usize)
        => |driver, null| copy([to, from], len, Sync(null), driver);
    cuMemcpyDtoDAsync_v2 3020, cuMemcpyDtoDAsync_v2_ptsz 7000
        (to: Address, from: Address, len: usize, on: Stream)
        => |driver, null| copy([to, from], len, Async(on.or(null)), driver);
    cuMemcpyHtoD_v2 3020, cuMemcpyHtoD_v2_ptds 7000 (to: Address, from: Opaque, len: usize)
        => |driver, null| one_sided(Extent::line(to, len, 1), Sync(null), driver);
    cuMemcpyHtoDAsync_v2 3020, cuMemcpyHtoDAsync_v2_ptsz 7000
        (to: Address, from: Opaque, len: usize, on: Stream)
        => |driver, null| one_sided(Extent::line(to, len, 1), Async(on.or(null)), driver);
    cuMemcpyDtoH_v2 3020, cuMemcpyDtoH_v2_ptds 7000 (to: Opaque, from: Address, len: usize)
        => |driver, null| one_sided(Extent::line(from, len, 1), Sync(null), driver);
    cuMemcpyDtoHAsync_v2 3020, cuMemcpyDtoHAsync_v2_ptsz 7000
        (to: Opaque, from: Address, len: usize, on: Stream)
        => |driver, null| one_sided(Extent::line(from, len, 1), Async(on.or(null)), driver);
    cuMemcpyPeer 4000, cuMemcpyPeer_ptds 7000
        (to: Address, there: Context, from: Address, here: Context, len: usize)
        => |driver, null| peer_copy([to, from], len, Sync(null), driver);
    cuMemcpyPeerAsync 4000, cuMemcpyPeerAsync_ptsz 7000
        (to: Address, there: Context, from: Address, here: Context, len: usize, on: Stream)
        => |driver, null| peer_copy([to, from], len, Async(on.or(null)), driver);
    cuMemcpy2D_v2 3020, cuMemcpy2D_v2_ptds 7000 (what: *const Rectangle)
        => |driver, null| rectangle(what, Sync(null), driver);
    cuMemcpy2DAsync_v2 3020, cuMemcpy2DAsync_v2_ptsz 7000 (what: *const Rectangle, on: Stream)
        => |driver, null| rectangle(what, Async(on.or(null)), driver);
    cuMemcpy2DUnaligned_v2 3020, cuMemcpy2DUnaligned_v2_ptds 7000 (what: *const Rectangle)
        => |driver, null| rectangle(what, Sync(null), driver);
    cuMemcpy3D_v2 3020, cuMemcpy3D_v2_ptds 7000 (what: *const Cuboid)
        => |driver, null| cuboid(what, Sync(null), driver);
    cuMemcpy3DAsync_v2 3020, cuMemcpy3DAsync_v2_ptsz 7000 (what: *const Cuboid, on: Stream)
        => |driver, null| cuboid(what, Async(on.or(null)), driver);
    cuMemcpy3DPeer 4000, cuMemcpy3DPeer_ptds 7000 (what: *const Cuboid)
        => |driver, null| cuboid(what, Sync(null), driver);
    cuMemcpy3DPeerAsync 4000, cuMemcpy3DPeerAsync_ptsz 7000 (what: *const Cuboid, on: Stream)
        => |driver, null| cuboid(what, Async(on.or(null)), driver);

    // Fills.
    cuMemsetD8_v2 3020, cuMemsetD8_v2_ptds 7000 (to: Address, value: u8, count: usize)
        => |driver, null| one_sided(Extent::line(to, count, 1), Sync(null), driver);
    cuMemsetD8Async 3020, cuMemsetD8Async_ptsz 7000
        (to: Address, value: u8, count: usize, on: Stream)
        => |driver, null| one_sided(Extent::line(to, count, 1), Async(on.or(null)), driver);
    cuMemsetD16_v2 3020, cuMemsetD16_v2_ptds 7000 (to: Address, value: u16, count: usize)
        => |driver, null| one_sided(Extent::line(to, count, 2), Sync(null), driver);
    cuMemsetD16Async 3020, cuMemsetD16Async_ptsz 7000
        (to: Address, value: u16, count: usize, on: Stream)
        => |driver, null| one_sided(Extent::line(to, count, 2), Async(on.or(null)), driver);
    cuMemsetD32_v2 3020, cuMemsetD32_v2_ptds 7000 (to: Address, value: u32, count: usize)
        => |driver, null| one_sided(Extent::line(to, count, 4), Sync(null), driver);
    cuMemsetD32Async 3020, cuMemsetD32Async_ptsz 7000
        (to: Address, value: u32, count: usize, on: Stream)
        => |driver, null| one_sided(Extent::line(to, count, 4), Async(on.or(null)), driver);
    cuMemsetD2D8_v2 3020, cuMemsetD2D8_v2_ptds 7000
        (to: Address, pitch: usize, value: u8, count: usize, rows: usize)
        => |driver, null|
            one_sided(Extent::rows(to, pitch, count, 1, rows), Sync(null), driver);
    cuMemsetD2D8Async 3020, cuMemsetD2D8Async_ptsz 7000
        (to: Address, pitch: usize, value: u8, count: usize, rows: usize, on: Stream)
        => |driver, null|
            one_sided(Extent::rows(to, pitch, count, 1, rows), Async(on.or(null)), driver);
    cuMemsetD2D16_v2 3020, cuMemsetD2D16_v2_ptds 7000
        (to: Address, pitch: usize, value: u16, count: usize, rows: usize)
        => |driver, null|
            one_sided(Extent::rows(to, pitch, count, 2, rows), Sync(null), driver);
    cuMemsetD2D16Async 3020, cuMemsetD2D16Async_ptsz 7000
        (to: Address, pitch: usize, value: u16, count: usize, rows: usize, on: Stream)
        => |driver, null|
            one_sided(Extent::rows(to, pitch, count, 2, rows), Async(on.or(null)), driver);
    cuMemsetD2D32_v2 3020, cuMemsetD2D32_v2_ptds 7000
        (to: Address, pitch: usize, value: u32, count: usize, rows: usize)
        => |driver, null|
            one_sided(Extent::rows(to, pitch, count, 4, rows), Sync(null), driver);
    cuMemsetD2D32Async 3020, cuMemsetD2D32Async_ptsz 7000
        (to: Address, pitch: usize, value: u32, count: usize, rows: usize, on: Stream)
        => |driver, null|
            one_sided(Extent::rows(to, pitch, count, 4, rows), Async(on.or(null)), driver);

    // These may need what the pool has cached. A first launch loads the kernel's code, and may enlarge
    // every thread's stack.
    cuGraphInstantiateWithParams 12000, cuGraphInstantiateWithParams_ptsz 12000
        (to: Opaque, graph: Opaque, parameters: Opaque)
        => |driver, _| retry(driver);
    cuGraphUpload 11010, cuGraphUpload_ptsz 11010 (graph: Opaque, on: Stream)
        => |driver, _| retry(driver);
    cuGraphLaunch 10000, cuGraphLaunch_ptsz 10000 (graph: Opaque, on: Stream)
        => |driver, _| retry(driver);
    cuLaunchKernel 4000, cuLaunchKernel_ptsz 7000
        (kernel: Opaque, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint,
         z: c_uint, shared: c_uint, on: Stream, arguments: Opaque, extra: Opaque)
        => |driver, _| retry(driver);
    cuLaunchKernelEx 11060, cuLaunchKernelEx_ptsz 11060
        (config: Opaque, kernel: Opaque, arguments: Opaque, extra: Opaque)
        => |driver, _| retry(driver);
    cuLaunchCooperativeKernel 9000, cuLaunchCooperativeKernel_ptsz 9000
        (kernel: Opaque, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, x: c_uint, y: c_uint,
         z: c_uint, shared: c_uint, on: Stream, arguments: Opaque)
        => |driver, _| retry(driver);
}
