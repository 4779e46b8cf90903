// Drives the shim as PyTorch does, on two imitation cards. `run.py` gives each case a process.

#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>

#include <cassert>
#include <csignal>
#include <fstream>
#include <thread>

#include "users_allocator.h"
#include "vmpool.h"

#define CASE(name) extern "C" void name()

namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace caching = c10::cuda::CUDACachingAllocator;
using caching::TraceEntry;

constexpr size_t kMiB = 1 << 20;
constexpr c10::MempoolId_t kPlain{0, 1}, kUsers{0, 2};

// `run.py` sets these.
extern "C" {
void* shim;
vmpool_pool* first_pool;
void* array_view;
}

template <typename... Arguments>
static void call_shim(const char* name, Arguments... arguments) {
  reinterpret_cast<void (*)(Arguments...)>(dlsym(shim, name))(arguments...);
}

static bool has_context(c10::DeviceIndex device) {
  unsigned flags = 0;
  int is_active = 0;
  cuDevicePrimaryCtxGetState(device, &flags, &is_active);
  return is_active;
}

static caching::CUDAAllocator& start() {
  c10::cuda::_internal::setHasPrimaryContext(has_context);
  caching::init(c10::cuda::device_count());
  return *caching::get();
}

static c10::DataPtr allocate_on(c10::DeviceIndex device, size_t size) {
  c10::cuda::CUDAGuard guard(device);
  return caching::get()->allocate(size);
}

static c10::DataPtr allocate_in(c10::MempoolId_t pool, size_t size) {
  caching::beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
  c10::DataPtr block = allocate_on(0, size);
  caching::endAllocateToPool(0, pool);
  caching::releasePool(0, pool);
  return block;
}

template <typename Step>
static std::string failure_of(Step step) {
  try {
    step();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return "";
}

// The imitation's memory is the host's.
static int& value_in(const c10::DataPtr& block) { return *static_cast<int*>(block.get()); }

CASE(the_devices_are_those_that_cuda_starts_with) {
  setenv("IMITATION_DEVICES", "3", 1);
  assert(!caching::get()->initialized());
  assert(start().snapshot({0, 0}, true).device_traces.size() == 3);
  assert(allocate_on(2, kMiB).get() != nullptr);
  assert(!has_context(0) && !has_context(1));
}

CASE(pytorch_keeps_its_allocator_if_caching_is_turned_off_before_cuda_starts) {
  setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", 1);
  assert(start().name() == "native" && caching::get()->initialized());
  assert(c10::GetAllocator(c10::kCUDA) == caching::get());
}

CASE(a_graph_captures_a_copy_between_linked_cards) {
  auto& allocator = start();
  c10::DataPtr from = allocate_on(0, kMiB), to = allocate_on(1, kMiB);
  allocator.enablePeerAccess(0, 1);
  c10::cuda::CUDAGuard guard(0);
  cudaSetDevice(0);
  CUstream stream;
  CUgraph graph;
  CUgraphExec executable;
  assert(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) == CUDA_SUCCESS);
  assert(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) == CUDA_SUCCESS);
  assert(allocator.memcpyAsync(to.get(), 1, from.get(), 0, kMiB, stream, true) == cudaSuccess);
  assert(cuStreamEndCapture(stream, &graph) == CUDA_SUCCESS);
  assert(cuGraphInstantiateWithFlags(&executable, graph, 0) == CUDA_SUCCESS);
  value_in(from) = 7;
  assert(cuGraphLaunch(executable, stream) == CUDA_SUCCESS);
  assert(cudaDeviceSynchronize() == cudaSuccess && value_in(to) == 7);
}

CASE(a_copy_passes_between_cards_with_no_link) {
  setenv("IMITATION_UNLINKED", "1", 1);
  auto& allocator = start();
  c10::DataPtr from = allocate_on(0, kMiB), to = allocate_on(1, kMiB);
  value_in(from) = 7;
  cudaSetDevice(0);
  assert(failure_of([&] { allocator.enablePeerAccess(0, 1); }).find("no path") !=
         std::string::npos);
  assert(cudaMemcpyAsync(to.get(), from.get(), kMiB, cudaMemcpyDefault) == cudaErrorInvalidValue);
  assert(allocator.memcpyAsync(to.get(), 1, from.get(), 0, kMiB, nullptr, false) == cudaSuccess);
  assert(cudaDeviceSynchronize() == cudaSuccess && value_in(to) == 7);
}

CASE(a_route_on_another_device_leaves_the_current_one_alone) {
  start().beginAllocateToPool(1, kPlain, [](cudaStream_t) { return true; });
  assert(c10::cuda::current_device() == 0 && !has_context(0));
}

CASE(nccl_is_shown_only_the_segments_of_a_users_allocator) {
  auto& allocator = start();
  std::vector<TraceEntry::Action> heard;
  allocator.attachAllocatorTraceTracker([&](const TraceEntry& entry) {
    if (entry.action_ != TraceEntry::ALLOC && entry.action_ != TraceEntry::FREE_REQUESTED &&
        entry.action_ != TraceEntry::FREE_COMPLETED)
      heard.push_back(entry.action_);
  });
  allocator.createOrIncrefPool(0, kPlain, nullptr);
  allocator.createOrIncrefPool(0, kUsers, std::make_shared<caching::UsersAllocator>());
  {
    c10::DataPtr blocks[]{allocate_on(0, 40 * kMiB), allocate_in(kPlain, 40 * kMiB),
                          allocate_in(kUsers, 40 * kMiB)};
    auto segments = allocator.snapshot({0, 0}, true).segments;
    assert(segments.size() == 1 && segments[0].owner_private_pool_id == kUsers);
    assert(allocator.snapshot(kPlain, true).segments.empty());
    call_shim("vmpool_torch_set_python_snapshot", true);
    assert(allocator.snapshot({0, 0}, true).segments.size() >= 3);
  }
  for (auto pool : {kPlain, kUsers}) allocator.releasePool(0, pool);
  allocator.emptyCache({0, 0});
  assert((heard == std::vector{TraceEntry::SEGMENT_ALLOC, TraceEntry::SEGMENT_FREE}));
}

CASE(a_users_allocator_may_free_tensors_in_its_calls) {
  auto& allocator = start();
  auto users = std::make_shared<caching::UsersAllocator>();
  allocator.createOrIncrefPool(0, kPlain, nullptr);
  allocator.createOrIncrefPool(0, kUsers, users);
  std::vector<c10::DataPtr> garbage;
  for (int count = 0; count < 2; ++count) garbage.push_back(allocate_in(kPlain, kMiB));
  users->in_each_call = [&] { garbage.pop_back(); };
  allocate_in(kUsers, kMiB);
  assert(users->segments == 1);
  allocator.releasePool(0, kUsers);
  allocator.emptyCache({0, 0});
  assert(users->segments == 0 && garbage.empty() && users.use_count() == 1);
}

CASE(running_out_says_first_what_was_asked_and_what_would_fit) {
  start();
  c10::DataPtr kept = allocate_on(0, 24 * kMiB);
  allocate_on(0, 1000 * kMiB);
  std::string text = failure_of([] { allocate_on(0, 1536 * kMiB); });
  assert(text.starts_with(
      "CUDA out of memory. Tried to allocate 1.50 GiB, but only 1000.00 MiB would fit: "));
}

CASE(a_graph_tree_gives_no_memory_while_the_pool_sleeps) {
  auto& allocator = start();
  allocator.createOrIncrefPool(0, kPlain, nullptr);
  c10::DataPtr block = allocate_in(kPlain, kMiB);
  allocator.getCheckpointState(0, kPlain);
  block.clear();
  assert(vmpool_sleep(first_pool, true) == VMPOOL_OK);
  assert(failure_of([] { allocate_in(kPlain, kMiB); }).find("asleep") != std::string::npos);
}

CASE(a_graph_tree_keeps_its_tags_apart) {
  auto& allocator = start();
  allocator.createOrIncrefPool(0, kPlain, nullptr);
  vmpool_set_tag("first");
  c10::DataPtr block = allocate_in(kPlain, kMiB);
  void* sleeping = block.get();
  allocator.getCheckpointState(0, kPlain);
  block.clear();
  assert(vmpool_sleep_tag(first_pool, "first", true, false) == VMPOOL_OK);
  assert(failure_of([] { allocate_in(kPlain, kMiB); }).find("\"first\" is") != std::string::npos);
  vmpool_set_tag("second");
  assert(allocate_in(kPlain, kMiB).get() != sleeping);
  assert(vmpool_wake(first_pool) == VMPOOL_OK);
  vmpool_set_tag("first");
  assert(allocate_in(kPlain, kMiB).get() == sleeping);
}

// As in PyTorch 2.11, where a function with no symbol asks for the workspace.
static c10::DataPtr new_workspace() { return caching::get()->allocate(32 * kMiB); }
c10::DataPtr getCurrentCUDABlasHandle() { return new_workspace(); }

static vmpool_stats pool_stats() {
  vmpool_stats stats{sizeof stats};
  assert(vmpool_get_stats(first_pool, &stats) == VMPOOL_OK);
  return stats;
}

CASE(a_workspace_of_cublas_has_no_tag) {
  start();
  call_shim("vmpool_torch_watch_workspaces");
  vmpool_set_tag("model");
  c10::DataPtr workspace = getCurrentCUDABlasHandle(), tensor = allocate_on(0, 64 * kMiB);
  assert(vmpool_sleep_tag(first_pool, "model", false, false) == VMPOOL_OK);
  assert(pool_stats().held_bytes == 32 * kMiB && pool_stats().asleep_bytes == 64 * kMiB);
}

CASE(a_workspace_of_cublas_leaves_no_overflow_behind) {
  start();
  call_shim("vmpool_torch_watch_workspaces");
  c10::DataPtr spike = allocate_on(0, 1100 * kMiB), workspace = getCurrentCUDABlasHandle();
  spike.clear();
  assert(vmpool_trim(first_pool) == VMPOOL_OK);
  assert(workspace && pool_stats().overflow_bytes == 0);
}

CASE(recording_a_stream_on_a_view_reaches_its_array) {
  auto& allocator = start();
  c10::Device device(c10::kCUDA, 0);
  auto unknown = c10::cuda::getStreamFromExternal(reinterpret_cast<cudaStream_t>(0x1234), 0);
  auto record = [&](void* address) { allocator.recordStream({address, device}, unknown); };
  assert(failure_of([&] { record(array_view); }).find("INVALID_HANDLE") != std::string::npos);
  assert(failure_of([&] { record(&device); }).empty());
}

CASE(a_thread_that_python_ends_in_a_destructor_is_parked) {
  struct TakesTheGil {
    ~TakesTheGil() { pthread_exit(nullptr); }
  };
  call_shim("vmpool_torch_begin_exit");
  static std::atomic<pid_t> thread;
  std::thread([] {
    TakesTheGil gil;
    thread = gettid();
  }).detach();
  // The test's alarm ends this if the thread never sleeps.
  for (std::string id, name, state; state != "S"; std::this_thread::yield())
    std::ifstream(c10::str("/proc/self/task/", thread.load(), "/stat")) >> id >> name >> state;
  assert(tgkill(getpid(), thread, 0) == 0);
}
