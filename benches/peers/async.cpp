// The driver's stream-ordered allocator, on a pool of its own that never releases memory unasked.
#include "worker.hpp"

class Async {
 public:
  // The driver defragments only when the card is full, so a limit is the rest of the card, taken.
  explicit Async(size_t limit) {
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    CU(cuMemPoolCreate, &pool_, &properties);
    cuuint64_t never = UINT64_MAX;
    CU(cuMemPoolSetAttribute, pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &never);
    const size_t free = card_memory().free;
    if (limit != 0 && limit < free) CU(cuMemAlloc, &ballast_, free - limit);
  }

  ~Async() {
    trim();
    CU(cuMemPoolDestroy, pool_);
    if (ballast_ != 0) CU(cuMemFree, ballast_);
  }

  void* allocate(size_t bytes, CUstream stream) {
    CUdeviceptr pointer;
    const auto attempt = [&] {
      return DRIVER(cuMemAllocFromPoolAsync)(&pointer, bytes, pool_, stream);
    };
    CUresult result = attempt();
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
      trim();
      result = attempt();
    }
    if (result == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
    check(result, "cuMemAllocFromPoolAsync");
    return reinterpret_cast<void*>(pointer);
  }

  void free(void* pointer, size_t, CUstream stream) {
    CU(cuMemFreeAsync, reinterpret_cast<CUdeviceptr>(pointer), stream);
  }

  size_t peak_held() {
    cuuint64_t peak;
    CU(cuMemPoolGetAttribute, pool_, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &peak);
    return peak;
  }

 private:
  void trim() {
    CU(cuCtxSynchronize);
    CU(cuMemPoolTrimTo, pool_, 0);
  }

  CUmemoryPool pool_;
  CUdeviceptr ballast_ = 0;
};

int main(int argc, char** argv) { return argc < 2 ? 2 : serve<Async>(argv[1]); }
