// PyTorch's allocator interface as it is in 2.11, whichever release the shim is built for.
//
// The build defines TORCH_MINOR. A method that older releases lack is written without `override`.
#pragma once

#include "common.h"

namespace vmpool_torch {

class Interface : public caching::CUDAAllocator {
#if TORCH_MINOR < 11
 public:
  virtual caching::SnapshotInfo snapshot(PoolId, bool with_history) = 0;
  virtual void createOrIncrefPool(DeviceIndex, PoolId, std::shared_ptr<CUDAAllocator>) = 0;
  virtual void setUseOnOOM(DeviceIndex, PoolId, bool) = 0;
  virtual void recordHistory(bool, caching::CreateContextFn, size_t, caching::RecordContext, bool,
                             const std::vector<std::string>& skipped) = 0;

  caching::SnapshotInfo snapshot(PoolId id) final { return snapshot(id, true); }
  void setUseOnOOM(DeviceIndex device, PoolId id) final { setUseOnOOM(device, id, true); }

  void createOrIncrefPool(DeviceIndex device, PoolId id, CUDAAllocator* source) final {
    createOrIncrefPool(device, id, std::shared_ptr<CUDAAllocator>(source, [](auto) {}));
  }

  void recordHistory(bool is_on, caching::CreateContextFn gatherer, size_t capacity,
                     caching::RecordContext when, bool clear) final {
    recordHistory(is_on, gatherer, capacity, when, clear, {});
  }
#endif

#if TORCH_MINOR >= 10
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex) final {
    return {};
  }
#endif

#if TORCH_MINOR >= 12
  // It hears of requests that a setting of PyTorch's own allocator turns down.
  void attachOomRejectionObserver(caching::OomRejectionObserver) final {}
#endif

#if TORCH_MINOR >= 14
  bool supportsUserMetadata() final { return true; }
#endif
};

}  // namespace vmpool_torch
