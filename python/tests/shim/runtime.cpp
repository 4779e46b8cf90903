// As much of the CUDA runtime as c10 and the shim call, over the imitation driver.
//
// The real runtime cannot run on that. This one is loaded first, and so takes its place.

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace {

thread_local int current = 0;

cudaError_t status(CUresult result) { return static_cast<cudaError_t>(result); }

CUcontext context_of(int device) {
  CUcontext context = nullptr;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, device);
  return context;
}

// Like the real runtime, it makes the current device's context at the first call that needs one.
template <typename Call, typename... Arguments>
cudaError_t in_context(Call call, Arguments... arguments) {
  cuCtxSetCurrent(context_of(current));
  return status(call(arguments...));
}

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return status(cuDriverGetVersion(version)); }

cudaError_t cudaGetDeviceCount(int* count) {
  cuInit(0);
  return status(cuDeviceGetCount(count));
}

cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current = device;
  return status(cuCtxSetCurrent(context_of(device)));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int owner, unsigned flags) {
  return in_context(cuCtxEnablePeerAccess, context_of(owner), flags);
}

cudaError_t cudaMalloc(void** to, size_t size) {
  return in_context(cuMemAlloc, reinterpret_cast<CUdeviceptr*>(to), size);
}

cudaError_t cudaFree(void* block) { return in_context(cuMemFree, address(block)); }
cudaError_t cudaDeviceSynchronize() { return in_context(cuCtxSynchronize); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* all) {
  return in_context(cuMemGetInfo, free, all);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return status(cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* is) {
  return in_context(cuStreamIsCapturing, stream, reinterpret_cast<CUstreamCaptureStatus*>(is));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return in_context(cuMemcpyDtoDAsync, address(to), address(from), size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t size, cudaStream_t stream) {
  return in_context(cuMemcpyPeerAsync, address(to), context_of(to_device), address(from),
                    context_of(from_device), size, stream);
}
