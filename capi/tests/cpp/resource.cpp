// The memory resource behind CCCL's own interfaces, on the imitation driver, which counts the calls
// on dead streams. It cannot hold work back: capi/src/tests/detached.rs tests the order of reuse.

#include <cuda.h>

#include <vmpool.hpp>

#include "expect.hpp"

using cuda::mr::device_accessible;

static_assert(cuda::mr::synchronous_resource_with<vmpool::memory_resource, device_accessible>);
static_assert(cuda::mr::resource_with<vmpool::memory_resource, device_accessible>);
static_assert(!cuda::has_property<vmpool::memory_resource, cuda::mr::host_accessible>);
static_assert(std::is_convertible_v<cuda::stream_ref, vmpool::stream_ref>);

extern "C" std::size_t imitation_bad_handles();

// The CUDA runtime does not start on that driver, so these stand in for it.
cudaStream_t awaited;
cudaError_t outcome_of_waits = cudaSuccess;
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  awaited = stream;
  return outcome_of_waits;
}
const char* cudaGetErrorString(cudaError_t) { return "the runtime failed"; }

constexpr std::size_t limit = 8 * MiB;

vmpool::pool make_pool() {
  vmpool_options options{};
  options.limit_bytes = limit;
  return vmpool::pool(options);
}

CUstream make_stream() {
  CUstream stream;
  EXPECT(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) == CUDA_SUCCESS);
  return stream;
}

void memory_is_reused_though_both_of_its_streams_are_gone() {
  cuda::mr::any_resource<device_accessible> resource{vmpool::memory_resource(make_pool())};
  const CUstream producer = make_stream(), consumer = make_stream(), next = make_stream();
  void* block = resource.allocate(producer, limit, 256);
  cuStreamDestroy(producer);
  EXPECT(cuMemsetD8Async(CUdeviceptr(block), 1, limit, consumer) == CUDA_SUCCESS);
  resource.deallocate(consumer, block, limit, 256);
  cuStreamDestroy(consumer);
  resource.deallocate(next, resource.allocate(next, limit, 256), limit, 256);
  EXPECT(imitation_bad_handles() == 0);
}

void a_synchronous_allocation_waits_and_leaks_nothing_if_that_fails() {
  const auto pool = make_pool();
  vmpool::memory_resource resource(pool);
  resource.deallocate_sync(resource.allocate_sync(limit), limit);
  EXPECT(awaited == cudaStreamLegacy);
  outcome_of_waits = cudaErrorLaunchFailure;
  EXPECT_THROWS(vmpool::error, resource.allocate_sync(limit));
  EXPECT(pool.stats().live_blocks == 0);
}

void a_stream_may_be_destroyed_once_it_is_no_longer_retained() {
  const auto pool = make_pool();
  vmpool::memory_resource resource(pool);
  const CUstream stream = make_stream();
  {
    const vmpool::retained_stream retained(stream, pool);
    void* block = resource.allocate(retained.get(), MiB);
    // Only a block whose stream is sure to last can be freed by its address alone.
    EXPECT(vmpool_free(block) == VMPOOL_OK);
  }
  cuStreamDestroy(stream);
  pool.trim();
  EXPECT(pool.stats().held_bytes == 0);
}

void references_keep_the_resources_identity_and_its_errors() {
  const auto pool = make_pool();
  vmpool::memory_resource resource(pool), same(pool), other(make_pool());
  using Ref = cuda::mr::resource_ref<device_accessible>;
  EXPECT(Ref(resource) == Ref(same) && Ref(resource) != Ref(other));

  const CUstream stream = make_stream();
  Ref ref(resource);
  EXPECT_THROWS(std::bad_alloc, ref.allocate(stream, limit + 1, 256));
  EXPECT_THROWS(std::bad_alloc, ref.allocate(stream, SIZE_MAX, 256));
  EXPECT_THROWS(vmpool::error, ref.allocate(stream, 1, 48));
  ref.deallocate(stream, ref.allocate(stream, 0, 256), 0, 256);
  void* page = ref.allocate(stream, 100, 4096);
  EXPECT(CUdeviceptr(page) % 4096 == 0 && pool.stats().live_bytes == 100);
  same.deallocate(stream, page, 100, 4096);
  EXPECT(pool.stats().live_blocks == 0);
}

void a_free_on_a_bad_stream_leaves_the_block_allocated() {
  const auto pool = make_pool();
  vmpool::memory_resource resource(pool);
  const CUstream stream = make_stream(), dead = make_stream();
  void* block = resource.allocate(stream, MiB);
  cuStreamDestroy(dead);
  resource.deallocate(dead, block, MiB);
  EXPECT(pool.stats().live_blocks == 1);
  resource.deallocate(stream, block, MiB);
  EXPECT(pool.stats().live_blocks == 0);
}

int main() {
  CUcontext context;
  EXPECT(cuInit(0) == CUDA_SUCCESS && cuDevicePrimaryCtxRetain(&context, 0) == CUDA_SUCCESS);
  EXPECT(cuCtxSetCurrent(context) == CUDA_SUCCESS);
  memory_is_reused_though_both_of_its_streams_are_gone();
  a_synchronous_allocation_waits_and_leaks_nothing_if_that_fails();
  a_stream_may_be_destroyed_once_it_is_no_longer_retained();
  references_keep_the_resources_identity_and_its_errors();
  EXPECT(imitation_bad_handles() == 0);
  a_free_on_a_bad_stream_leaves_the_block_allocated();
}
