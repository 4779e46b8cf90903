// RMM's containers on the resource, and Thrust and CUB on the vector. It needs a GPU: `.ci/bundle
// cpp` builds it.

#include <thrust/count.h>
#include <thrust/fill.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <cub/device/device_reduce.cuh>
#include <cuda/atomic>
#include <optional>
#include <rmm/cuda_stream.hpp>
#include <rmm/device_scalar.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/device_vector.hpp>
#include <rmm/exec_policy.hpp>
#include <vmpool.hpp>

#include "expect.hpp"

#define CUDA(...) EXPECT((__VA_ARGS__) == cudaSuccess)

static_assert(cuda::mr::resource_with<vmpool::memory_resource, cuda::mr::device_accessible>);
static_assert(std::is_convertible_v<vmpool::memory_resource&, rmm::device_async_resource_ref>);

using Flag = cuda::atomic_ref<int, cuda::thread_scope_system>;

constexpr size_t limit = 64 * MiB;

__global__ void fill_when_open(int* gate, int* values, size_t count, int value) {
  // It gives up after some seconds, so that a host which waits for it fails and does not hang.
  for (int turn = 0; turn < 10'000 && Flag(*gate).load() == 0; ++turn) __nanosleep(1'000'000);
  for (size_t index = threadIdx.x; index < count; index += blockDim.x) values[index] = value;
}

// Holds a kernel back until the host opens it.
class Gate {
 public:
  Gate() {
    CUDA(cudaMallocHost(&flag_, sizeof *flag_));
    *flag_ = 0;
  }
  Gate(const Gate&) = delete;
  ~Gate() { CUDA(cudaFreeHost(flag_)); }

  void fill(rmm::device_uvector<int>& values, int value, cudaStream_t stream) const {
    fill_when_open<<<1, 1024, 0, stream>>>(flag_, values.data(), values.size(), value);
    CUDA(cudaGetLastError());
  }

  void open() const { Flag(*flag_).store(1); }

 private:
  int* flag_;
};

rmm::cuda_stream make_stream() { return {rmm::cuda_stream::flags::non_blocking}; }

vmpool::pool make_pool() {
  vmpool_options options{};
  options.limit_bytes = limit;
  // Splitting a chunk would make the host wait for a kernel that is waiting for the host.
  options.max_chunk_bytes = 2 * MiB;
  return vmpool::pool(options);
}

// The first containers fill the pool, so the last can only have their memory.
void memory_is_reused_after_the_stream_of_its_free(size_t bytes_each) {
  const auto pool = make_pool();
  const vmpool::memory_resource resource(pool);
  const Gate gate;
  std::optional producer = make_stream();
  cudaStream_t consumer;
  CUDA(cudaStreamCreateWithFlags(&consumer, cudaStreamNonBlocking));
  const auto next = make_stream();

  std::vector<rmm::device_uvector<int>> old;
  while (old.size() < limit / bytes_each)
    old.emplace_back(bytes_each / sizeof(int), *producer, resource);
  producer->synchronize();
  producer.reset();
  for (auto& values : old) {
    values.set_stream(consumer);
    if (&values == &old.front() || &values == &old.back()) gate.fill(values, 1, consumer);
  }
  old.clear();
  CUDA(cudaStreamDestroy(consumer));

  void* early;
  EXPECT(vmpool_try_alloc(pool.get(), limit, next.value(), &early) == VMPOOL_OUT_OF_MEMORY);
  gate.open();
  rmm::device_uvector<int> all(limit / sizeof(int), next, resource);
  thrust::fill(thrust::cuda::par.on(next.value()), all.begin(), all.end(), 2);
  CUDA(cudaDeviceSynchronize());
  EXPECT(thrust::count(thrust::cuda::par, all.begin(), all.end(), 2) == all.ssize());
}

void rmm_runs_on_it_as_the_current_resource() {
  const auto pool = make_pool();
  rmm::mr::set_current_device_resource(vmpool::memory_resource(pool));
  {
    const auto first = make_stream(), second = make_stream();
    rmm::device_uvector<int> values(MiB, first);
    thrust::sequence(rmm::exec_policy(first), values.begin(), values.end());
    values.resize(2 * MiB, second);
    thrust::sort(rmm::exec_policy(second), values.begin(), values.begin() + MiB,
                 cuda::std::greater{});
    EXPECT(values.front_element(second) == int{MiB} - 1);

    const rmm::device_vector<int> sevens(1000, 7);
    const int nine = 9;
    const rmm::device_scalar<int> scalar(nine, cuda::stream_ref(first));
    EXPECT(sevens[999] == 7 && scalar.value(first) == 9 && pool.stats().live_blocks == 3);
    EXPECT_THROWS(std::bad_alloc, rmm::device_buffer(limit, first));
  }
  rmm::mr::reset_current_device_resource();
  pool.trim();
  EXPECT(pool.stats().held_bytes == 0);
}

void thrust_and_cub_run_on_a_vector_that_grows() {
  const auto pool = make_pool();
  const auto owner = make_stream();
  const cudaStream_t stream = owner.value();
  const auto policy = thrust::cuda::par_nosync(vmpool::thrust_allocator(stream, pool)).on(stream);

  vmpool::device_vector<long> values(0, stream, pool);
  for (size_t size = 1; size <= 2 * MiB; size *= 2) {
    const size_t old = values.size();
    values.resize(size);
    thrust::sequence(policy, values.begin() + old, values.end(), long(old));
  }
  const long count = values.size();
  const size_t before = pool.stats().live_bytes;
  thrust::sort(policy, values.begin(), values.end(), cuda::std::greater{});
  EXPECT(values.element(0) == count - 1 && values.element(count - 1) == 0);
  EXPECT(pool.stats().peak_live_bytes >= before + count * sizeof(long));

  vmpool::device_vector<long> sum(1, stream, pool);
  using ResourceProperty =
      cuda::std::execution::prop<cuda::mr::get_memory_resource_t, vmpool::memory_resource>;
  const cuda::std::execution::env<cuda::stream_ref, ResourceProperty> environment{
      stream, ResourceProperty{{}, vmpool::memory_resource(pool)}};
  CUDA(cub::DeviceReduce::Sum(values.begin(), sum.begin(), count, environment));
  EXPECT(sum.element(0) == count * (count - 1) / 2);
}

// Many programs reset the device at the end of `main`, before their destructors run.
void destructors_may_run_after_a_reset() {
  size_t before, after, total;
  {
    const auto pool = make_pool();
    cudaStream_t stream;
    CUDA(cudaStreamCreate(&stream));
    const vmpool::device_vector<char> values(32 * MiB, stream, pool);
    const vmpool::device_buffer<char> buffer(MiB, stream, pool);
    CUDA(cudaDeviceReset());
    CUDA(cudaMemGetInfo(&before, &total));
  }
  CUDA(cudaMemGetInfo(&after, &total));
  EXPECT(after >= before + 32 * MiB);
}

int main() {
  // Loading a kernel waits for running ones, so the one that waits for the host comes first.
  cudaFuncAttributes attributes;
  CUDA(cudaFuncGetAttributes(&attributes, fill_when_open));
  memory_is_reused_after_the_stream_of_its_free(128 << 10);
  memory_is_reused_after_the_stream_of_its_free(32 * MiB);
  rmm_runs_on_it_as_the_current_resource();
  thrust_and_cub_run_on_a_vector_that_grows();
  destructors_may_run_after_a_reset();
  std::puts("ok");
}
