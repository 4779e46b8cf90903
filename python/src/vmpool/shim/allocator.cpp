// PyTorch's CUDA allocator interface, over one vmpool pool for each device.
//
// PyTorch's two-function plug-in will not do: it has no statistics, no answer for cuDNN's
// benchmark mode and no way to run out of memory.

#include <pthread.h>

#include "device.h"
#include "put_off.h"
#include "release.h"
#include "sharing.h"
#include "snapshot.h"

namespace vmpool_torch {
namespace {

using When = History::When;

thread_local bool is_entering_capture = false;

// Where in the Python program this thread's `empty_cache` comes from. Zero for a call from C++.
thread_local uint64_t python_place = 0;

class Allocator final : public Interface {
 public:
  Allocator(vmpool_pool* const* pools, size_t count, CUDAAllocator& native)
      : books_(count), native_(native) {
    for (size_t index = 0; index < count; ++index) {
      devices_.push_back(std::make_unique<Device>(pools[index], index, books_));
    }
  }

  std::string name() override { return "vmpool"; }
  void init(int) override { initialized_ = true; }
  bool initialized() override { return initialized_; }

  // Allocation

  c10::DataPtr allocate(size_t size) override {
    if (C10_UNLIKELY(!is_caching_)) return native().allocate(size);
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    return owner_of(allocate_on(stream, size), stream.device_index());
  }

  void* raw_alloc(size_t size) override {
    return allocate_on(c10::cuda::getCurrentCUDAStream(), size);
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return allocate_on(c10::cuda::getStreamFromExternal(stream, c10::cuda::current_device()), size);
  }

  void raw_delete(void* address) override {
    if (address == nullptr) return;
    Block block = books_.free(address, books_.gather(When::ALL));
    at(block.device).free(block);
    if (c10::memoryProfilingEnabled()) profile(block, -1);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return is_caching_ ? release : native_.raw_deleter();
  }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    // A tensor may also be a view of memory that another library or process owns.
    if (data.get() == nullptr || data.get_deleter() != release) return;
    if (!books_.add_guest(data.get(), stream))
      check(vmpool_record_use(data.get(), handle_of(stream)));
  }

  void* getBaseAllocation(void* address, size_t* size) override {
    Segment segment = segment_of(books_.get(address));
    if (size != nullptr) *size = segment.size;
    return segment.address;
  }

  void emptyCache(PoolId only) override {
    for (auto& device : devices_) {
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

  // What is missing may be with deleted graphs, with other streams, or with other processes.
  void make_room(DeviceIndex index) {
    collect_sent_tensors();
    at(index).sweep();
  }

  // With caching off, each tensor is a cudaMalloc of its own, which a sanitizer can watch.
  bool isEnabled() const override { return is_caching_; }
  void enable(bool caching) override {
    vmpool_complete_trims();
    native().enable(caching);
    is_caching_ = caching;
  }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

  // Limits

  void setMemoryFraction(double fraction, DeviceIndex index) override {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction: ", fraction);
    auto bytes = static_cast<size_t>(fraction * card(index).second);
    check(vmpool_set_limit(at(index).pool, fraction == 1 ? 0 : std::max<size_t>(bytes, 1)));
  }

  double getMemoryFraction(DeviceIndex index) override {
    double limit = stats(index).limit_bytes;
    return limit == 0 ? 1.0 : std::min(1.0, limit / card(index).second);
  }

  // Bounds the workspaces that cuDNN's benchmark mode tries. Free memory need not be contiguous.
  void cacheInfo(DeviceIndex index, size_t* largest) override {
    vmpool_stats pool = stats(index);
    size_t reach = pool.held_bytes + card(index).first;
    if (pool.limit_bytes != 0) reach = std::min(reach, pool.limit_bytes);
    *largest = reach - std::min(reach, pool.live_bytes);
  }

  // Private pools, for CUDA graphs and MemPool

  void beginAllocateToPool(DeviceIndex index, PoolId id, Routes::Filter filter) override {
    handle_of(c10::cuda::getCurrentCUDAStream(index));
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
    for (const Block& block : books_.live_in(index, id)) live.insert(block.address);
    return live == expected;
  }

  // Other processes

  caching::ShareableHandle shareIpcHandle(void* address) override {
    collect_sent_tensors();
    Block block = books_.get(address);
    return sharing::send(block, segment_of(block));
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (!sharing::is_ours(handle)) return native().getIpcDevPtr(std::move(handle));
    return sharing::receive(at(c10::cuda::current_device()).pool, handle);
  }

  // Statistics

  caching::DeviceStats getDeviceStats(DeviceIndex index) override {
    return books_.with_tally(index,
                             [pool = stats(index)](Tally& tally) { return tally.with(pool); });
  }

  void resetPeakStats(DeviceIndex index) override {
    check(vmpool_reset_peaks(at(index).pool));
    books_.with_tally(index, [](Tally& tally) { tally.reset_peaks(); });
  }

  void resetAccumulatedStats(DeviceIndex index) override {
    books_.with_tally(index, [pool = stats(index)](Tally& tally) { tally.reset_totals(pool); });
  }

  // Snapshots and history

  caching::SnapshotInfo snapshot(PoolId only, bool with_history) override {
    caching::SnapshotInfo info{};
    info.device_traces.resize(devices_.size());
    for (auto& device : devices_) {
      describe(*device, books_, only, stats(device->index).held_bytes, info, with_history);
    }
    return info;
  }

  bool isHistoryEnabled() override {
    return books_.with_history([](History& history) { return history.is_on(); });
  }

  void recordHistory(bool is_on, caching::CreateContextFn gatherer, size_t capacity, When when,
                     bool clear, const std::vector<std::string>& skipped) override {
    History::Settings settings{is_on, capacity, {}};
#if TORCH_MINOR >= 11
    for (const auto& name : skipped) {
      settings.skipped.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    }
#endif
    books_.with_history(
        [&](History& history) { history.configure(settings, gatherer, when, clear); });
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    books_.with_history([&](History& history) { history.add_tracker(std::move(tracker)); });
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
    DeviceIndex device = c10::cuda::current_device();
    books_.with_history([&](History& history) { history.annotate(device, notes); });
  }

  void pushCompileContext(std::string& name) override { History::compile_contexts.push_back(name); }
  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }
  void setUserMetadata(const std::string& text) { History::user_metadata = text; }
  std::string getUserMetadata() { return History::user_metadata; }

#if TORCH_MINOR >= 12
  Context getContextForPointer(const void* address) override { return books_.context_at(address); }
#endif

#if TORCH_MINOR >= 14
  void annotateMemory(const void* address, const std::string& text) override {
    Block block = books_.get(const_cast<void*>(address));
    Context context = books_.gather(When::ALLOC);
    books_.with_history([&](History& history) {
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
                          cudaStream_t stream, bool) override {
    // Between devices, mapped memory needs the peer form unless access was allowed both ways.
    if (to_device != from_device)
      return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    if (vmpool_try_copy(at(to_device).pool, to, from, size, stream)) return cudaSuccess;
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    if (vmpool_try_copy(devices_.at(stream.device_index())->pool, to, from, size, stream)) return;
    C10_CUDA_CHECK(cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream));
  }

 private:
  Device& at(DeviceIndex index) {
    TORCH_CHECK(index >= 0 && static_cast<size_t>(index) < devices_.size(),
                "vmpool: there is no device ", static_cast<int>(index));
    return *devices_[index];
  }

  // PyTorch's own allocator. It caches nothing here, but knows memory that is not vmpool's.
  CUDAAllocator& native() {
    std::call_once(native_started_, [&] { native_.init(static_cast<int>(devices_.size())); });
    return native_;
  }

  vmpool_stats stats(DeviceIndex index) {
    vmpool_stats out{sizeof out};
    check(vmpool_get_stats(at(index).pool, &out));
    return out;
  }

  // `torch.cuda.graph` empties the cache, since PyTorch's own graph pools cannot draw on it. Ours
  // can, and a trim would move the next step's tensors. But the driver needs room for the graph.
  bool may_keep_cache(DeviceIndex index) {
    return is_entering_capture && stats(index).held_bytes > 0 && card(index).first > 1024 * kMiB;
  }

  // Its free and total bytes.
  static std::pair<size_t, size_t> card(DeviceIndex index) {
    c10::cuda::CUDAGuard guard(index);
    std::pair<size_t, size_t> bytes;
    C10_CUDA_CHECK(cudaMemGetInfo(&bytes.first, &bytes.second));
    return bytes;
  }

  static c10::DataPtr owner_of(void* block, DeviceIndex index) {
    return {block, block, release, c10::Device(c10::kCUDA, index)};
  }

  Segment segment_of(const Block& block) {
    if (block.pool == kNoPool) return block.as_segment();
    auto find = [&](PrivatePool& pool) { return pool.segment_around(block.address); };
    return at(block.device).with_pool(block.pool, find);
  }

  // The stream's handle, made ready for the pool. A thread seldom changes its stream.
  cudaStream_t handle_of(CUDAStream stream) {
    thread_local std::optional<std::pair<CUDAStream, cudaStream_t>> last;
    if (C10_UNLIKELY(!last || last->first != stream)) {
      // An external stream is left to go with its last block.
      if (!is_external(stream)) check(vmpool_retain_stream(at(stream.device_index()).pool, stream));
      last.emplace(stream, stream.stream());
    }
    return last->second;
  }

  void* allocate_on(CUDAStream stream, size_t size) {
    if (size == 0) return nullptr;
    Block block{nullptr, size, handle_of(stream), stream.device_index()};
    block.context = books_.gather(When::STATE);
    at(block.device).place(block, stream);
    if (C10_UNLIKELY(block.address == nullptr)) retry_or_throw(block, stream);
    books_.add(block);
    if (c10::memoryProfilingEnabled()) profile(block, 1);
    return block.address;
  }

  C10_NOINLINE void retry_or_throw(Block& block, CUDAStream stream) {
    Device& device = at(block.device);
    books_.with_tally(block.device, [](Tally& tally) { tally.note_retry(); });
    make_room(block.device);
    device.place(block, stream);
    if (block.address != nullptr) return;
    std::string cause = device.has_users_source(block.pool)
                            ? "the allocator of this MemPool has none to give"
                            : vmpool_last_error();
    if (block.pool == kNoPool) device.borrow(block);
    if (block.address == nullptr) out_of_memory(block, cause);
  }

  [[noreturn]] void out_of_memory(const Block& block, const std::string& cause) {
    auto [free_bytes, total_bytes] = card(block.device);
    Segment place = block.as_segment();
    place.address = reinterpret_cast<Address>(free_bytes);  // As the viewer expects.
    books_.with_tally(block.device, [](Tally& tally) { tally.note_failure(); });
    books_.with_history([&](History& history) {
      history.record(History::Entry::OOM, place, block.requested, block.context);
    });
    auto [allocated, reserved] = totals(block.device);
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(block.requested), allocated, reserved,
                                     c10::Device(c10::kCUDA, block.device));
    std::unique_lock lock(observers_mutex_);
    auto observers = observers_;
    lock.unlock();
    for (auto& observer : observers)
      observer(block.device, block.requested, total_bytes, free_bytes);
    // Libraries that retry with a smaller batch look for these first words.
    C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory. vmpool: " + cause);
  }

  // Frees the tensors that were dropped here while their receivers still had them, if they no
  // longer do.
  static void collect_sent_tensors() {
    auto* callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto& name : callbacks->Keys()) callbacks->Create(name)->Execute();
  }

  // Allocated and reserved bytes.
  std::pair<size_t, size_t> totals(DeviceIndex index) {
    caching::DeviceStats figures = getDeviceStats(index);
    return {figures.allocated_bytes[0].current, figures.reserved_bytes[0].current};
  }

  C10_NOINLINE void profile(const Block& block, int64_t sign) {
    auto [allocated, reserved] = totals(block.device);
    c10::reportMemoryUsageToProfiler(block.address, sign * static_cast<int64_t>(block.size()),
                                     allocated, reserved, c10::Device(c10::kCUDA, block.device));
  }

  static void release(void* block);

  Books books_;
  std::vector<std::unique_ptr<Device>> devices_;
  CUDAAllocator& native_;
  std::once_flag native_started_;
  std::atomic<bool> initialized_{false}, is_caching_{true};
  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

// Never deleted: tensors are freed until the process ends, after static destructors too.
Allocator* installed = nullptr;

// A forked child frees nothing: the memory is its parent's, and a lock may be held for ever.
bool is_forked = false;

void Allocator::release(void* block) {
  if (!is_forked) warn_on_failure([&] { installed->raw_delete(block); });
}

}  // namespace

// Whether PyTorch's present allocator may already have handed out memory.
extern "C" C10_EXPORT int vmpool_torch_is_late() { return caching::get()->initialized(); }

// Says whether this thread is inside `torch.cuda.graph.__enter__`.
extern "C" C10_EXPORT void vmpool_torch_set_entering_capture(bool is) { is_entering_capture = is; }

// Says where this thread's `empty_cache` comes from, or with zero that it has returned.
extern "C" C10_EXPORT void vmpool_torch_set_place(uint64_t place) { python_place = place; }

// Frees what an allocation on `device` would before it failed.
extern "C" C10_EXPORT void vmpool_torch_make_room(int device) {
  warn_on_failure([&] { installed->make_room(static_cast<DeviceIndex>(device)); });
}

// Makes PyTorch allocate from `pools`, which are in device order and outlive the process.
extern "C" C10_EXPORT void vmpool_torch_attach(vmpool_pool* const* pools, size_t count) {
  installed = new Allocator(pools, count, *caching::get());
  caching::allocator = installed;
  c10::SetAllocator(c10::kCUDA, installed);  // For torch.accelerator, which looks here.
  pthread_atfork(nullptr, nullptr, [] { is_forked = installed->initialized(); });
}

}  // namespace vmpool_torch
