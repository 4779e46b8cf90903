// The parts of PyTorch's allocator interface that vmpool lacks. Each raises NotImplementedError.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace vmpool_torch {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;

class Unsupported : public caching::CUDAAllocator {
 public:
  void setMemoryFraction(double, DeviceIndex) final {
    refuse("set_per_process_memory_fraction: pass limit= to vmpool.install");
  }

  bool isEnabled() const final { return true; }
  void enable(bool caching) final {
    if (!caching) refuse("turning caching off");
  }

  caching::ShareableHandle shareIpcHandle(void*) final { refuse(kSharing); }
  std::shared_ptr<void> getIpcDevPtr(std::string) final { refuse(kSharing); }

  caching::SnapshotInfo snapshot(MempoolId_t, bool) final { refuse(kHistory); }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) final {
    refuse(kHistory);
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) final { refuse(kHistory); }
  bool isHistoryEnabled() final { return false; }
  void recordHistory(bool enabled, caching::CreateContextFn, size_t, caching::RecordContext, bool,
                     const std::vector<std::string>&) final {
    if (enabled) refuse(kHistory);
  }

  void createOrIncrefPool(DeviceIndex, MempoolId_t, std::shared_ptr<CUDAAllocator>) final {
    refuse(kMemPool);
  }
  void setUseOnOOM(DeviceIndex, MempoolId_t, bool) final { refuse(kMemPool); }
  void setNoSplit(DeviceIndex, MempoolId_t) final { refuse(kMemPool); }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex, MempoolId_t) final {
    refuse(kTrees);
  }
  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex,
                                                  std::shared_ptr<caching::AllocatorState>) final {
    refuse(kTrees);
  }
  bool checkPoolLiveAllocations(DeviceIndex, MempoolId_t, const std::unordered_set<void*>&) final {
    refuse(kTrees);
  }

 private:
  static constexpr auto kSharing = "sharing CUDA tensors between processes";
  static constexpr auto kHistory =
      "memory snapshots or history: see vmpool.report and the trace= of vmpool.install";
  static constexpr auto kMemPool = "torch.cuda.MemPool";
  static constexpr auto kTrees =
      "the CUDA graph trees of torch.compile (mode=\"reduce-overhead\" or \"max-autotune\")";

  [[noreturn]] static void refuse(const char* what) {
    C10_THROW_ERROR(NotImplementedError, std::string("vmpool does not support ") + what);
  }
};

}  // namespace vmpool_torch
