// PyTorch's caching allocator, called directly in libc10_cuda: no tensors and no Python.
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "worker.hpp"

namespace cache = c10::cuda::CUDACachingAllocator;
using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;

template <bool expandable>
struct Torch {
  explicit Torch(size_t limit) {
    cache::init(1);
    if (Config::use_expandable_segments() != expandable) {
      throw std::runtime_error("PYTORCH_CUDA_ALLOC_CONF does not match this worker's mode");
    }
    cache::setMemoryFraction(limit == 0 ? 1.0 : double(limit) / card_memory().total, 0);
    cache::resetPeakStats(0);
  }

  ~Torch() {
    CU(cuCtxSynchronize);
    cache::emptyCache();
  }

  void* allocate(size_t bytes, CUstream stream) try {
    return cache::raw_alloc_with_stream(bytes, stream);
  } catch (const c10::OutOfMemoryError&) {
    throw std::bad_alloc();
  }

  void free(void* pointer, size_t, CUstream) { cache::raw_delete(pointer); }

  size_t peak_held() { return cache::getDeviceStats(0).reserved_bytes[0].peak; }
};

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const bool expandable = std::string(argv[2]) == "expandable";
  return expandable ? serve<Torch<true>>(argv[1]) : serve<Torch<false>>(argv[1]);
}
