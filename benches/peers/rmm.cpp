// RMM's pool and arena resources, each given its whole budget before the clock starts.
#include <rmm/logger.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "worker.hpp"

using Pool = rmm::mr::pool_memory_resource;
using Arena = rmm::mr::arena_memory_resource;

constexpr size_t alignment = 256;

template <class Resource>
class Rmm {
 public:
  explicit Rmm(size_t limit) : resource_(make(limit != 0 ? limit : card_memory().free / 10 * 9)) {}

  ~Rmm() { CU(cuCtxSynchronize); }

  void* allocate(size_t bytes, CUstream stream) {
    return resource_.allocate(cuda::stream_ref(stream), bytes, alignment);
  }

  void free(void* pointer, size_t bytes, CUstream stream) {
    resource_.deallocate(cuda::stream_ref(stream), pointer, bytes, alignment);
  }

  size_t peak_held() { return 0; }

 private:
  static Resource make(size_t budget) {
    budget -= budget % alignment;
    if constexpr (std::is_same_v<Resource, Pool>) {
      return Pool(rmm::mr::cuda_memory_resource(), budget, budget);
    } else {
      return Arena(rmm::mr::cuda_memory_resource(), budget);
    }
  }

  Resource resource_;
};

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  rmm::default_logger().set_level(rapids_logger::level_enum::off);
  return std::string(argv[2]) == "arena" ? serve<Rmm<Arena>>(argv[1]) : serve<Rmm<Pool>>(argv[1]);
}
