// PyTorch's CUDA allocator interface, over one vmpool pool for each device.
//
// PyTorch's two-function plug-in will not do: it has no statistics, no answer for cuDNN's
// benchmark mode and no way to run out of memory.
#pragma once

#include <c10/util/env.h>

#include "devices.h"
#include "interface.h"
#include "internal.h"
#include "sharing.h"
#include "snapshot.h"
#include "workspace.h"

namespace vmpool_torch {

class Allocator final : public Interface {
  using When = History::When;

 public:
  // Never deleted: tensors are freed until the process ends, after static destructors too.
  static inline Allocator* installed = nullptr;

  // Set once a tag or overflow could reach a workspace.
  static inline std::atomic<bool> watches_workspaces{false};

  static inline thread_local bool is_entering_capture = false;
  static inline thread_local bool is_python_snapshot = false;

  // Where in the Python program this thread's `empty_cache` comes from. Zero for a call from C++.
  static inline thread_local uint64_t python_place = 0;

  Allocator(vmpool_pool* const* pools, size_t count, CUDAAllocator& native)
      : devices_(pools, count), native_(native) {}

  static void make_current(CUDAAllocator& allocator) {
    caching::allocator = &allocator;
    c10::SetAllocator(c10::kCUDA, &allocator);  // Where torch.accelerator looks.
  }

  std::string name() override { return "vmpool"; }
  bool initialized() override { return !devices_.all().empty(); }

  // CUDA has started. Until now, the program could still choose its devices and turn caching off.
  void init(int count) override {
    if (c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") != true)
      return devices_.set_count(count);
    std::fputs("vmpool: torch keeps its own allocator: PYTORCH_NO_CUDA_MEMORY_CACHING is set\n",
               stderr);
    make_current(native());
  }

  // Allocation

  c10::DataPtr allocate(size_t size) override {
    if (C10_UNLIKELY(!is_caching_)) return native().allocate(size);
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    if (C10_UNLIKELY(watches_workspaces) && Workspaces::is_asked_by(__builtin_return_address(0)))
      return allocate_workspace(stream, size);
    return owner_of(devices_.allocate(stream, size), stream.device_index());
  }

  void* raw_alloc(size_t size) override {
    return devices_.allocate(c10::cuda::getCurrentCUDAStream(), size);
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return devices_.allocate(c10::cuda::getStreamFromExternal(stream, c10::cuda::current_device()),
                             size);
  }

  void raw_delete(void* address) override {
    // A forked child frees nothing: the memory is its parent's, and a lock may be held for ever.
    if (address != nullptr && !vmpool_is_forked()) devices_.free(address);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return is_caching_ ? release : native_.raw_deleter();
  }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    if (data.get() == nullptr) return;
    // It may be a view of a `GrowableArray`, or of memory that another library or process owns.
    if (data.get_deleter() != release) return check(vmpool_record_view_use(data.get(), stream));
    if (!registry_.record_stream(data.get(), stream))
      check(vmpool_record_use(data.get(), devices_.handle_of(stream)));
  }

  void* getBaseAllocation(void* address, size_t* size) override {
    Segment segment = devices_.segment_of(registry_.get(address));
    if (size != nullptr) *size = segment.size;
    return segment.address;
  }

  void emptyCache(PoolId only) override {
    for (auto& device : devices_.all()) {
      if (only == kNoPool) {
        device->sweep();
        if (may_keep_cache(device->index)) continue;
        check(python_place == 0 ? vmpool_trim(device->pool)
                                : vmpool_request_trim(device->pool, python_place));
      } else {
        warn_on_failure([&] { device->sweep(only); });
      }
    }
  }

  void make_room(DeviceIndex index) { devices_.make_room(index); }

  // With caching off, each tensor is a cudaMalloc of its own, which a sanitizer can watch.
  bool isEnabled() const override { return is_caching_; }
  void enable(bool caching) override {
    vmpool_complete_trims();
    native().enable(caching);
    is_caching_ = caching;
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    devices_.add_observer(std::move(observer));
  }

  // Limits

  void setMemoryFraction(double fraction, DeviceIndex index) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction: ", fraction);
    auto bytes = static_cast<size_t>(fraction * Devices::card(index).second);
    check(vmpool_set_limit(at(index).pool, fraction == 1 ? 0 : std::max<size_t>(bytes, 1)));
  }

  double getMemoryFraction(DeviceIndex index) override {
    double limit = devices_.pool_stats(index).limit_bytes;
    return limit == 0 ? 1.0 : std::min(1.0, limit / Devices::card(index).second);
  }

  // Bounds the workspaces that cuDNN's benchmark mode tries. Free memory need not be contiguous.
  void cacheInfo(DeviceIndex index, size_t* largest) override {
    vmpool_stats pool = devices_.pool_stats(index);
    size_t reach = pool.held_bytes + Devices::card(index).first;
    if (pool.limit_bytes != 0) reach = std::min(reach, pool.limit_bytes);
    *largest = reach - std::min(reach, pool.live_bytes);
  }

  // Private pools, for CUDA graphs and MemPool

  void beginAllocateToPool(DeviceIndex index, PoolId id, Routes::Filter filter) override {
    devices_.handle_of(c10::cuda::getCurrentCUDAStream(index));
    at(index).begin_route(id, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex index, PoolId id) override { at(index).end_route(id); }

  void createOrIncrefPool(DeviceIndex index, PoolId id, PrivatePool::Source source) override {
    at(index).with_pool(id, [&](PrivatePool& pool) {
      if (source) pool.users_source = std::move(source);
      pool.users += 1;
    });
  }

  // The memory stays until a sweep: a compiled graph's last outputs lie in it, and own none.
  void releasePool(DeviceIndex index, PoolId id) override {
    at(index).with_pool(id, [](PrivatePool& pool) { pool.users -= pool.users > 0; });
  }

  int getPoolUseCount(DeviceIndex index, PoolId id) override {
    return at(index).with_pool(id, [](PrivatePool& pool) { return pool.users; });
  }

  void setUseOnOOM(DeviceIndex index, PoolId id, bool lends) override {
    at(index).with_pool(id, [&](PrivatePool& pool) { pool.lends = lends; });
  }

  void setNoSplit(DeviceIndex index, PoolId id) {
    at(index).with_pool(id, [](PrivatePool& pool) { pool.splits = false; });
  }

  // The graph trees of torch.compile

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex index,
                                                              PoolId id) override {
    return at(index).checkpoint(id);
  }

  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex index, std::shared_ptr<caching::AllocatorState> state) override {
    auto* saved = dynamic_cast<Device::Checkpoint*>(state.get());
    TORCH_CHECK(saved != nullptr, "vmpool: that is not one of its checkpoints");
    caching::CheckpointDelta delta{at(index).restore(*saved), {}};
    for (const Block& block : saved->blocks)
      delta.dataptrs_allocd.push_back(owner_of(block.address, index));
    return delta;
  }

  bool checkPoolLiveAllocations(DeviceIndex index, PoolId id,
                                const std::unordered_set<void*>& expected) override {
    std::unordered_set<void*> live;
    for (const Block& block : registry_.live_in(index, id)) live.insert(block.address);
    return live == expected;
  }

  // Other processes

  caching::ShareableHandle shareIpcHandle(void* address) override {
    Devices::collect_sent_tensors();
    Block block = registry_.get(address);
    return sharing::send(block, devices_.segment_of(block));
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (!sharing::is_ours(handle)) return native().getIpcDevPtr(std::move(handle));
    return sharing::receive(at(c10::cuda::current_device()).pool, handle);
  }

  // Statistics

  caching::DeviceStats getDeviceStats(DeviceIndex index) override {
    return devices_.torch_stats(index);
  }

  void resetPeakStats(DeviceIndex index) override {
    check(vmpool_reset_peaks(at(index).pool));
    registry_.with_statistics(index, [](Statistics& it) { it.reset_peaks(); });
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    registry_.with_statistics(
        index, [pool = devices_.pool_stats(index)](Statistics& it) { it.reset_totals(pool); });
  }

  // Snapshots and history

  caching::SnapshotInfo snapshot(PoolId only, bool with_history) override {
    caching::SnapshotInfo info{};
    info.device_traces.resize(devices_.all().size());
    for (auto& device : devices_.all()) {
      describe(*device, registry_, only, devices_.pool_stats(device->index).held_bytes, info,
               with_history);
    }
    // NCCL registers every segment that it is shown, and vmpool's memory does not allow that.
    if (!is_python_snapshot && registry_.with_history(std::mem_fn(&History::is_tracked))) {
      auto& all = info.segments;
      all.erase(std::remove_if(all.begin(), all.end(), [](auto& it) { return it.is_expandable; }),
                all.end());
    }
    return info;
  }

  bool isHistoryEnabled() override {
    return registry_.with_history([](History& history) { return history.is_on(); });
  }

  void recordHistory(bool is_on, caching::CreateContextFn gatherer, size_t capacity, When when,
                     bool clear, const std::vector<std::string>& skipped) override {
    History::Settings settings{is_on, capacity, {}};
#if TORCH_MINOR >= 11
    for (const auto& name : skipped) {
      settings.skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    }
#endif
    registry_.with_history(
        [&](History& history) { history.configure(settings, gatherer, when, clear); });
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    registry_.with_history([&](History& history) { history.add_tracker(std::move(tracker)); });
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
    DeviceIndex device = c10::cuda::current_device();
    registry_.with_history([&](History& history) { history.annotate(device, notes); });
  }

  void pushCompileContext(std::string& name) override { History::compile_contexts.push_back(name); }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }
  void setUserMetadata(const std::string& text) { History::user_metadata = text; }
  std::string getUserMetadata() { return History::user_metadata; }

#if TORCH_MINOR >= 12
  Context getContextForPointer(const void* address) override {
    return registry_.context_at(address);
  }
#endif

#if TORCH_MINOR >= 14
  void annotateMemory(const void* address, const std::string& text) override {
    Block block = registry_.get(address);
    Context context = registry_.gather(When::ALLOC);
    registry_.with_history([&](History& history) {
      std::string usual = std::exchange(History::user_metadata, text);
      history.record(History::Entry::ANNOTATE, block.as_segment(), block.requested, context);
      History::user_metadata = usual;
    });
  }
#endif

  // Copies

  void enablePeerAccess(DeviceIndex reader, DeviceIndex owner) override {
    check(vmpool_allow_peer(at(owner).pool, reader));
    native().enablePeerAccess(reader, owner);  // For memory that is not vmpool's.
  }

  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool has_peer_access) override {
    if (to_device == from_device) {
      if (vmpool_try_copy(at(to_device).pool, to, from, size, stream)) return cudaSuccess;
    } else if (!has_peer_access) {
      // Mapped memory then needs the peer form, which no graph can capture.
      return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    }
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    if (vmpool_try_copy(at(stream.device_index()).pool, to, from, size, stream)) return;
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream));
  }

 private:
  Device& at(DeviceIndex index) const { return devices_.at(index); }

  // PyTorch's own allocator. It caches nothing here, but knows memory that is not vmpool's.
  CUDAAllocator& native() {
    std::call_once(native_started_, [&] { native_.init(c10::cuda::device_count()); });
    return native_;
  }

  // It has no tag. While the pool overflows it comes from the driver, if that has room: in host
  // memory it would slow every product for good.
  c10::DataPtr allocate_workspace(CUDAStream stream, size_t size) {
    NoTag no_tag;
    DeviceIndex index = stream.device_index();
    c10::DataPtr pooled = owner_of(devices_.allocate(stream, size), index);
    if (!pooled || !vmpool_is_overflowing(at(index).pool) ||
        registry_.get(pooled.get()).pool != kNoPool) {
      return pooled;
    }
    c10::cuda::CUDAStreamCaptureModeGuard beside_captures(cudaStreamCaptureModeRelaxed);
    void* own = nullptr;
    if (cudaMalloc(&own, size) != cudaSuccess) {
      (void)cudaGetLastError();
      return pooled;
    }
    return {own, own, [](void* it) { (void)cudaFree(it); }, pooled.device()};
  }

  // `torch.cuda.graph` empties the cache, since PyTorch's own graph pools cannot draw on it. Ours
  // can, and a trim would move the next step's tensors. But the driver needs room for the graph.
  bool may_keep_cache(DeviceIndex index) {
    return is_entering_capture && devices_.pool_stats(index).held_bytes > 0 &&
           Devices::card(index).first > 1024 * kMiB;
  }

  static c10::DataPtr owner_of(void* block, DeviceIndex index) {
    return {block, block, release, c10::Device(c10::kCUDA, index)};
  }

  static void release(void* block) {
    warn_on_failure([&] { installed->raw_delete(block); });
  }

  Devices devices_;
  Registry& registry_ = devices_.registry;
  CUDAAllocator& native_;
  std::once_flag native_started_;
  std::atomic<bool> is_caching_{true};
};

}  // namespace vmpool_torch
