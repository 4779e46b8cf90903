// Asks the driver what programs rely on. The answers are its result, so the pool must give the same.
#include <cuda.h>

#include <future>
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

  // The sweeper counts on the legacy stream being busy while a blocking one is.
  cudaStream_t blocking;
  check(cudaStreamCreate(&blocking));
  spin<<<1, 1, 0, blocking>>>();
  ASK(cudaStreamQuery(cudaStreamLegacy) == cudaErrorNotReady);
  check(cudaStreamSynchronize(blocking));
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

void overruns(char* block, size_t size) {
  char* other = plain(2 * size);
  const std::string host(size + 1, 0);
  for (size_t len : {size, size + 1}) {
    ASK(cudaMemset(block, 0, len));
    ASK(cudaMemsetAsync(block + 1, 0, len - 1));
    ASK(cudaMemset2D(block, len / 2 + len % 2, 0, len / 2, 2));
    ASK(cudaMemcpy(block, host.data(), len, cudaMemcpyHostToDevice));
    ASK(cudaMemcpy(other, block, len, cudaMemcpyDefault));
    ASK(cudaMemcpyAsync(block, other, len, cudaMemcpyDeviceToDevice, cudaStreamPerThread));
    ASK(cudaMemcpy2D(other, len, block, len, len, 1, cudaMemcpyDeviceToDevice));
  }
  cudaGetLastError();
  check(cudaDeviceSynchronize());
}

void sync_memops() {
  char* block = plain(MIB);
  unsigned is_set = 1;
  ASK(cuPointerSetAttribute(&is_set, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, CUdeviceptr(block)));
  is_set = 0;
  ASK(cuPointerGetAttribute(&is_set, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, CUdeviceptr(block)));
  ASK(is_set);
  ASK(waits(nullptr, [&] { return cudaMemset(block, 0, MIB); }));
}

void release_threshold() {
  cudaMemPoolProps properties{cudaMemAllocationTypePinned, cudaMemHandleTypeNone};
  properties.location = {cudaMemLocationTypeDevice, 0};
  cudaMemPool_t mempool;
  check(cudaMemPoolCreate(&mempool, &properties));
  const auto reserved = [&] {
    Word bytes;
    check(cudaMemPoolGetAttribute(mempool, cudaMemPoolAttrReservedMemCurrent, &bytes));
    return bytes / MIB;
  };
  for (Word threshold : {Word{0}, Word{64 * MIB}, ~Word{0}}) {
    void* block;
    check(cudaMemPoolSetAttribute(mempool, cudaMemPoolAttrReleaseThreshold, &threshold));
    check(cudaMallocFromPoolAsync(&block, 250 * MIB, mempool, nullptr));
    check(cudaFreeAsync(block, nullptr));
    ASK(reserved());
    check(cudaStreamSynchronize(nullptr));
    ASK(reserved());
  }
  check(cudaMemPoolTrimTo(mempool, 0));
  ASK(reserved());
}

// It asks nothing on a machine with one card.
void two_cards() {
  int count;
  check(cudaGetDeviceCount(&count));
  if (count < 2) return;
  char *first = plain(MIB), last = 0;
  ASK(cudaMemset(first, 7, MIB));
  check(cudaSetDevice(1));
  char* second = plain(MIB);
  ASK(cudaMemcpy(second, first, MIB, cudaMemcpyDeviceToDevice));
  check(cudaSetDevice(0));
  ASK(cudaMemcpy(&last, second + MIB - 1, 1, cudaMemcpyDeviceToHost));
  ASK(last);
}

// One thread waits in a free for longer than the pool holds a capture back.
void capture_beside_a_wait() {
  cudaStream_t busy = new_stream(), stream = new_stream();
  cudaGraph_t graph;
  char* block = plain(MIB);
  for (int n = 0; n < 30; n++) spin<<<1, 1, 0, busy>>>();
  auto freeing = std::async(std::launch::async, [=] { return cudaFree(block); });
  freeing.wait_for(std::chrono::milliseconds(200));
  ASK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  ASK(freeing.get());
  ASK(cudaStreamEndCapture(stream, &graph));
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
  char *block = plain(before / 2), *survivor = ordered(before / 4, nullptr);
  check(cudaDeviceSynchronize());
  ASK(cudaDeviceReset());
  ASK(cudaMemset(survivor, 0, MIB));
  ASK(cudaFreeAsync(survivor, nullptr));
  ASK(cudaDeviceSynchronize());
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
  overruns(plain(1000), 1000);
  overruns(ordered(1000, nullptr), 1000);
  sync_memops();
  release_threshold();
  two_cards();
  capture_beside_a_wait();
  pitched_texture();
  captures();
  shortage();
  reset();
  std::printf("result %s\nseconds 0\n", answers.c_str() + 2);
}
