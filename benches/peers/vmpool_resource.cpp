// vmpool's memory resource, called as RMM's are, with its streams retained or not.
#include <map>
#include <mutex>
#include <vmpool.hpp>

#include "worker.hpp"

constexpr size_t alignment = 256;

template <bool retains>
class VmpoolResource {
 public:
  explicit VmpoolResource(size_t limit) : pool_(make(limit)), resource_(pool_) {}

  void introduce(CUstream stream) {
    const std::lock_guard lock(mutex_);
    if (retains) retained_.try_emplace(stream, stream, pool_);
  }

  void* allocate(size_t bytes, CUstream stream) {
    return resource_.allocate(cuda::stream_ref(stream), bytes, alignment);
  }

  void free(void* pointer, size_t bytes, CUstream stream) {
    resource_.deallocate(cuda::stream_ref(stream), pointer, bytes, alignment);
  }

  size_t peak_held() { return pool_.stats().peak_held_bytes; }

 private:
  static vmpool::pool make(size_t limit) {
    vmpool_options options{};
    options.limit_bytes = limit;
    return vmpool::pool(options);
  }

  vmpool::pool pool_;
  vmpool::memory_resource resource_;
  std::mutex mutex_;
  std::map<CUstream, vmpool::retained_stream> retained_;
};

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const bool retains = std::string(argv[2]) == "retained";
  return retains ? serve<VmpoolResource<true>>(argv[1]) : serve<VmpoolResource<false>>(argv[1]);
}
