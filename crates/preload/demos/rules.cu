// Asks the driver what programs rely on. The answers are its result, so the pool must give the same.
#include <cuda.h>

#include <string>

#include "demo.cuh"

constexpr size_t MIB = 1 << 20;

std::string answers;

#define ASK(question) (answers += "; " #question " = " + std::to_string((long long)(question)))

__global__ void spin() {
  for (const long long start = clock64(); clock64() - start < 200'000'000;) continue;
}

// Its first launch enlarges the stack of every thread that the card could run.
__global__ void use_deep_stack(int* to, int index) {
  volatile int frame[4096];
  for (int n = 0; n < 4096; n++) frame[n] = n;
  *to = frame[index];
}

char* plain(size_t size) {
  char* block;
  check(cudaMalloc(&block, size));
  return block;
}

cudaStream_t new_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

char* ordered(size_t size, cudaStream_t stream) {
  char* block;
  check(cudaMallocAsync(&block, size, stream));
  return block;
}

size_t free_bytes() {
  size_t free, total;
  check(cudaMemGetInfo(&free, &total));
  return free;
}

template <typename Call>
bool waits(cudaStream_t stream, Call call) {
  spin<<<1, 1, 0, stream>>>();
  check(call());
  const bool has_waited = cudaStreamQuery(stream) == cudaSuccess;
  check(cudaStreamSynchronize(stream));
  return has_waited;
}

void waiting() {
  cudaStream_t busy = new_stream();
  cudaMemPool_t mempool;
  check(cudaDeviceGetDefaultMemPool(&mempool, 0));
  char *large = plain(8 * MIB), *first = ordered(MIB, busy), *second = ordered(MIB, busy);
  ASK(waits(busy, [&] { return cudaFree(large); }));
  ASK(waits(busy, [&] { return cudaMalloc(&large, 8 * MIB); }));
  ASK(waits(busy, [&] { return cudaFreeAsync(first, busy); }));
  ASK(waits(busy, [&] { return cudaFree(second); }));
  ASK(waits(busy, [&] { return cudaMemPoolTrimTo(mempool, 0); }));
}

void errors() {
  char *block = plain(MIB), *none;
  ASK(cudaMalloc(&none, 0));
  ASK(cudaMalloc(&none, size_t{1} << 45));
  ASK(cudaMallocAsync(&none, size_t{1} << 45, nullptr));
  ASK(cudaFree(block + 512));
  ASK(cudaFree(block));
  ASK(cudaFree(block));
  cudaGetLastError();
}

void queries(char* block, size_t size) {
  CUdeviceptr start = 0;
  size_t len = 0;
  ASK(cuMemGetAddressRange(&start, &len, CUdeviceptr(block + size - 1)));
  ASK(start == CUdeviceptr(block) && len == size);
  cudaPointerAttributes found;
  ASK(cudaPointerGetAttributes(&found, block + size - 1));
  ASK(found.type);
  ASK(found.device);
  ASK(found.devicePointer == block + size - 1 && !found.hostPointer);
  CUcontext context = nullptr;
  ASK(cuPointerGetAttribute(&context, CU_POINTER_ATTRIBUTE_CONTEXT, start));
  ASK(context != nullptr);
  char last = 0;
  ASK(cudaMemset(block, 7, size));
  ASK(cudaMemcpy(&last, block + size - 1, 1, cudaMemcpyDefault));
  ASK(last);
  ASK(cudaFree(block));
}

void pitched_texture() {
  cudaResourceDesc resource{cudaResourceTypePitch2D};
  auto& image = resource.res.pitch2D;
  image = {nullptr, cudaCreateChannelDesc<float>(), 250, 30};
  ASK(cudaMallocPitch(&image.devPtr, &image.pitchInBytes, 1000, 30));
  ASK(image.pitchInBytes);
  cudaTextureDesc reading{};
  cudaTextureObject_t texture;
  ASK(cudaCreateTextureObject(&texture, &resource, &reading, nullptr));
}

void captures() {
  cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  char *older = ordered(MIB, stream), *block;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  ASK(cudaMemsetAsync(block = ordered(MIB, stream), 1, MIB, stream));
  ASK(cudaFreeAsync(block, stream));
  ASK(cudaStreamEndCapture(stream, &graph));
  ASK(cudaGraphInstantiate(&executable, graph));
  ASK(cudaGraphLaunch(executable, stream));

  block = plain(MIB);
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  ASK(cudaFree(block));
  ASK(cudaMalloc(&block, MIB));
  ASK(cudaStreamEndCapture(stream, &graph));

  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  ASK(cudaMalloc(&block, MIB));
  ASK(cudaStreamEndCapture(stream, &graph));

  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  ASK(cudaStreamDestroy(stream));
  ASK(cudaFree(older));
  cudaGetLastError();
}

void shortage() {
  int* word = reinterpret_cast<int*>(plain(4));
  const size_t before = free_bytes();
  check(cudaFree(plain(before - 256 * MIB)));
  ASK(free_bytes() > before - 16 * MIB);
  use_deep_stack<<<1, 1>>>(word, 5);
  ASK(cudaGetLastError());
  ASK(cudaDeviceSynchronize());
}

void reset() {
  const size_t before = free_bytes();
  char* block = plain(before / 2);
  ASK(cudaDeviceReset());
  ASK(free_bytes() > before - 16 * MIB);
  ASK(cudaFree(block));
  ASK(cudaMemset(plain(before / 4 * 3), 0, MIB));
}

int main() {
  waiting();
  errors();
  for (size_t size : {size_t{1000}, 70 * MIB + 1}) {
    queries(plain(size), size);
    queries(ordered(size, nullptr), size);
  }
  pitched_texture();
  captures();
  shortage();
  reset();
  std::printf("result %s\nseconds 0\n", answers.c_str() + 2);
}
