// Grows a vector to 4 GiB, in steps that are each filled, beside Thrust's and RMM's vectors. It
// prints the median time and the peak of memory from the driver. It needs a GPU: `.ci/bundle cpp`
// builds it.

#include <thrust/count.h>
#include <thrust/device_vector.h>
#include <thrust/fill.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#include <rmm/mr/thrust_allocator_adaptor.hpp>
#include <vmpool.hpp>

constexpr size_t final_size = (size_t{4} << 30) / sizeof(int), step = (64 << 20) / sizeof(int);
constexpr int rounds = 5;
const cuda::stream_ref stream{cudaStreamLegacy};

struct Result {
  double milliseconds;
  size_t peak_bytes;
};

// The milliseconds until the GPU is done. `resize` returns where the elements are.
double grow(auto resize) {
  const auto policy = thrust::cuda::par_nosync.on(stream.get());
  const auto start = std::chrono::steady_clock::now();
  int* values = nullptr;
  for (size_t size = step; size <= final_size; size += step) {
    values = resize(size);
    thrust::fill_n(policy, values + size - step, step, 7);
  }
  stream.sync();
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  if (thrust::count(policy, values, values + final_size, 7) != final_size) {
    throw std::runtime_error("the vector has lost elements");
  }
  return time.count();
}

Result vmpool_vector_with(bool has_maximum) {
  using Vector = vmpool::device_vector<int>;
  const vmpool::pool pool;
  auto values =
      has_maximum ? Vector::with_max_size(final_size, stream, pool) : Vector(0, stream, pool);
  const double time = grow([&](size_t size) { return values.resize(size), values.data(); });
  return {time, pool.stats().peak_held_bytes};
}

// Gives `run` cudaMalloc, which is what Thrust and RMM use by default, and counts what it takes.
Result on_cuda_malloc(auto run) {
  rmm::mr::statistics_resource_adaptor counted{rmm::mr::cuda_memory_resource()};
  const double time = run(counted);
  return {time, size_t(counted.get_bytes_counter().peak)};
}

double thrust_vector(rmm::device_async_resource_ref resource) {
  using Allocator = rmm::mr::thrust_allocator<int>;
  thrust::device_vector<int, Allocator> values(Allocator(stream, resource));
  return grow(
      [&](size_t size) { return values.resize(size, thrust::no_init), values.data().get(); });
}

// Its `resize` copies each time, unless its user reserves ahead.
double rmm_vector(rmm::device_async_resource_ref resource, bool doubles) {
  rmm::device_uvector<int> values(0, stream, resource);
  return grow([&](size_t size) {
    if (doubles) values.reserve(std::bit_ceil(size), stream);
    values.resize(size, stream);
    return values.data();
  });
}

double rmm_vector_in_pool(rmm::device_async_resource_ref upstream) {
  rmm::mr::pool_memory_resource pool(upstream, 0);
  return rmm_vector(pool, true);
}

// Each round starts with no memory. One more comes first, to load the kernels.
void report(const char* name, auto run) {
  run();
  std::vector<Result> results(rounds);
  std::ranges::generate(results, run);
  std::ranges::sort(results, {}, &Result::milliseconds);
  const auto [time, peak] = results[rounds / 2];
  std::printf("| %s | %.1f | %.2f |\n", name, time, peak / double(1 << 30));
}

int main() try {
  cudaDeviceProp card;
  RMM_CUDA_TRY(cudaSetDevice(0));
  RMM_CUDA_TRY(cudaGetDeviceProperties(&card, 0));
  std::printf("| to 4 GiB by 64 MiB, on an %s | ms | peak GiB |\n|---|--:|--:|\n", card.name);
  report("vmpool::device_vector", [] { return vmpool_vector_with(false); });
  report("vmpool::device_vector, with a maximum", [] { return vmpool_vector_with(true); });
  report("thrust::device_vector", [] { return on_cuda_malloc(thrust_vector); });
  for (const bool doubles : {false, true}) {
    report(doubles ? "rmm::device_uvector, doubled" : "rmm::device_uvector", [&] {
      return on_cuda_malloc([&](auto& resource) { return rmm_vector(resource, doubles); });
    });
  }
  report("rmm::device_uvector, doubled in RMM's pool",
         [] { return on_cuda_malloc(rmm_vector_in_pool); });
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
