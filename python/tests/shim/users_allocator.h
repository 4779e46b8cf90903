// An allocator such as a program gives to a `MemPool`. Nothing touches its memory.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace c10::cuda::CUDACachingAllocator {

struct UsersAllocator : CUDAAllocator {
  std::function<void()> in_each_call = [] {};
  int segments = 0;
  char* end = reinterpret_cast<char*>(size_t{1} << 40);

  void* raw_alloc(size_t size) override {
    in_each_call();
    segments += 1;
    return std::exchange(end, end + size);
  }

  void raw_delete(void*) override {
    in_each_call();
    segments -= 1;
  }

  // clang-format off
#define NEVER override { std::abort(); }
  void* raw_alloc_with_stream(size_t, cudaStream_t) NEVER
  void init(int) NEVER
  double getMemoryFraction(DeviceIndex) NEVER
  void setMemoryFraction(double, DeviceIndex) NEVER
  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) NEVER
  void enable(bool) NEVER
  bool isEnabled() const NEVER
  void cacheInfo(DeviceIndex, size_t*) NEVER
  void* getBaseAllocation(void*, size_t*) NEVER
  void recordStream(const DataPtr&, CUDAStream) NEVER
  SnapshotInfo snapshot(MempoolId_t, bool) NEVER
  void beginAllocateToPool(DeviceIndex, MempoolId_t, std::function<bool(cudaStream_t)>) NEVER
  void endAllocateToPool(DeviceIndex, MempoolId_t) NEVER
  void releasePool(DeviceIndex, MempoolId_t) NEVER
  ShareableHandle shareIpcHandle(void*) NEVER
  std::shared_ptr<void> getIpcDevPtr(std::string) NEVER
  void recordHistory(bool, CreateContextFn, size_t,
                     RecordContext, bool, const std::vector<std::string>&) NEVER
  void attachOutOfMemoryObserver(OutOfMemoryObserver) NEVER
  void attachOomRejectionObserver(OomRejectionObserver) NEVER
  void attachAllocatorTraceTracker(AllocatorTraceTracker) NEVER
  void enablePeerAccess(DeviceIndex, DeviceIndex) NEVER
  cudaError_t memcpyAsync(void*, int, const void*, int, size_t, cudaStream_t, bool) NEVER
  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex, MempoolId_t) NEVER
  CheckpointDelta setCheckpointPoolState(DeviceIndex, std::shared_ptr<AllocatorState>) NEVER
  std::string name() NEVER
  bool initialized() NEVER
  void emptyCache(MempoolId_t) NEVER
  void recordStream(const DataPtr&, c10::Stream) NEVER
  CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) NEVER
  void resetAccumulatedStats(DeviceIndex) NEVER
  void resetPeakStats(DeviceIndex) NEVER
  DataPtr allocate(size_t) NEVER
  void copy_data(void*, const void*, std::size_t) const NEVER
#undef NEVER
  // clang-format on
};

}  // namespace c10::cuda::CUDACachingAllocator
