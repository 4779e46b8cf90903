// One device's memory: its vmpool pool, and the private pools beside that.
#pragma once

#include "deferred.h"
#include "private_pool.h"
#include "routes.h"

namespace vmpool_torch {

// Its lock is never held while a user's allocator runs. That may run Python, whose garbage
// collector may free a tensor.
class Device {
  using Lock = std::lock_guard<std::mutex>;

 public:
  struct Checkpoint final : caching::AllocatorState {
    PoolId pool;
    std::vector<Block> blocks;
  };

  vmpool_pool* const pool;
  const DeviceIndex index;

  Device(vmpool_pool* pool, DeviceIndex index, Registry& registry)
      : pool(pool), index(index), registry_(registry) {}

  // Sets the block's address, which is null if memory has run out, and its pool.
  void place(Block& block, CUDAStream stream) {
    if (C10_UNLIKELY(needs_lock_) && place_by_route(block, stream)) return;
    // A graph tree records anew whenever a static input, such as a KV cache, has moved. vmpool's
    // heap puts a step that repeats at the same addresses, but its lists of small blocks do not.
    // A wider alignment keeps a block off those lists.
    size_t alignment = has_tree_ && block.requested <= kMaxListed ? 2 * kUnit : kUnit;
    block.address = try_allocate([&](void** address) {
      return vmpool_alloc_aligned(pool, block.requested, alignment, block.stream, address);
    });
  }

  // The last resort: the free memory of a `MemPool` with `use_on_oom`.
  void borrow(Block& block) {
    Lock lock(mutex_);
    for (auto& [id, lender] : pools_) {
      if (block.address != nullptr || !lender.lends) continue;
      lender.allocate(block, block.stream);
      if (block.address != nullptr) block.pool = id;
    }
  }

  // Takes a block that the registry has just seen freed.
  void free(const Block& block) {
    bool is_plain = block.pool == kNoPool && block.recorded_streams.empty();
    C10_LIKELY(is_plain) ? check(vmpool_free(block.address)) : free_under_lock(block);
  }

  // Gives vmpool all that no tensor and no graph needs, or only what the pool `only` has.
  //
  // A deleted graph, or a reader of its outputs, may still be running on any stream. So this may
  // wait for the device. That would ruin a capture, so during one it does nothing.
  void sweep(PoolId only = kNoPool) {
    std::vector<std::pair<PrivatePool::Source, std::vector<Address>>> users_memory;
    std::unique_lock lock(mutex_);
    clean_up();
    if (routes_.has_capture()) return;
    if (only == kNoPool) finish_frees(true);
    for (auto entry = pools_.begin(); entry != pools_.end();) {
      auto& [id, unused] = *entry;
      bool goes = unused.users == 0 && (only == kNoPool || only == id);
      if (goes && unused.has_free_memory()) {
        c10::cuda::CUDAGuard guard(index);
        c10::cuda::device_synchronize();
      }
      if (goes) users_memory.emplace_back(unused.users_source, unused.release_free_memory());
      entry = goes && unused.is_empty() ? pools_.erase(entry) : std::next(entry);
    }
    lock.unlock();
    for (auto& [source, segments] : users_memory) {
      for (Address segment : segments) source->raw_delete(segment);
    }
  }

  void begin_route(PoolId id, Routes::Filter filter) {
    c10::cuda::CUDAGuard guard(index);  // The null stream is that of the current device.
    CUDAStream origin = c10::cuda::getCurrentCUDAStream(index);
    Lock lock(mutex_);
    clean_up(origin);
    PrivatePool& target = open(id);
    routes_.begin(id, target.memory(), origin, std::move(filter));
    target.users += 1;
    needs_lock_ = true;
  }

  void end_route(PoolId id) {
    Lock lock(mutex_);
    // A failed capture has lost its route and its user. PyTorch is about to take that user again.
    if (!routes_.end(id)) open(id).users += 1;
  }

  // Calls `step` with the private pool `id`, which is made if there is none.
  template <typename Step>
  auto with_pool(PoolId id, Step step) {
    Lock lock(mutex_);
    return step(open(id));
  }

  bool has_users_source(PoolId id) {
    return id != kNoPool &&
           with_pool(id, [](PrivatePool& it) { return it.users_source != nullptr; });
  }

  // Calls `look` with the private pools by id, while none can change.
  template <typename Look>
  void inspect(Look look) {
    Lock lock(mutex_);
    look(std::as_const(pools_));
  }

  std::shared_ptr<Checkpoint> checkpoint(PoolId id) {
    Lock lock(mutex_);
    has_tree_ = true;
    auto saved = std::make_shared<Checkpoint>();
    saved->pool = id;
    saved->blocks = registry_.live_in(index, id);
    for (Block& block : saved->blocks) {
      open(id).keep(block);
      block.recorded_streams.clear();
    }
    return saved;
  }

  // Makes the checkpoint's blocks the pool's live ones again, and returns those that were.
  std::vector<void*> restore(const Checkpoint& saved) {
    Lock lock(mutex_);
    TORCH_CHECK(!routes_.has_capture(), "vmpool: cannot restore a checkpoint during a capture");
    std::vector<void*> freed;
    for (const Block& live : registry_.live_in(index, saved.pool)) {
      Block block = registry_.free(live.address, nullptr);
      block.recorded_streams.empty() ? give_back(block) : deferred_.add(std::move(block));
      freed.push_back(live.address);
    }
    finish_frees(true);
    for (const Block& block : saved.blocks) {
      open(saved.pool).restore(block);
      registry_.add(Block(block));
    }
    return freed;
  }

 private:
  C10_NOINLINE bool place_by_route(Block& block, CUDAStream stream) {
    std::unique_lock lock(mutex_);
    clean_up();
    auto [id, on] = routes_.find(stream);
    block.pool = id;
    if (id == kNoPool) return false;
    open(id).allocate(block, on);
    if (block.address != nullptr || !open(id).users_source) return true;

    PrivatePool::Source source = open(id).users_source;
    lock.unlock();
    size_t size = PrivatePool::users_segment_size(block.size());
    Address start = ask(*source, size);
    if (start == nullptr) return true;
    lock.lock();
    open(id).add_users_segment(std::move(source), {start, size, on, index, id, true},
                               block.context);
    open(id).allocate(block, on);
    return true;
  }

  // Null if the user's allocator has no memory.
  static Address ask(caching::CUDAAllocator& source, size_t size) {
    vmpool_complete_trims();
    c10::cuda::CUDAStreamCaptureModeGuard even_in_a_capture(cudaStreamCaptureModeRelaxed);
    auto start = static_cast<Address>(source.raw_alloc(size));
    if (start == nullptr) (void)cudaGetLastError();
    return start;
  }

  C10_NOINLINE void free_under_lock(const Block& block) {
    Lock lock(mutex_);
    if (block.recorded_streams.empty()) return give_back(block);
    deferred_.add(block);
    clean_up();
  }

  PrivatePool& open(PoolId id) {
    return pools_.try_emplace(id, pool, registry_, index, id).first->second;
  }

  void give_back(const Block& block) {
    block.pool == kNoPool ? check(vmpool_free(block.address)) : open(block.pool).free(block);
  }

  // Forgets failed captures, and finishes the frees that can be. `wanted` is about to capture.
  void clean_up(std::optional<cudaStream_t> wanted = {}) {
    for (PoolId id : routes_.drop_failed(wanted)) open(id).users -= 1;
    if (!routes_.has_capture()) finish_frees(false);
    needs_lock_ = !routes_.empty() || !deferred_.empty();
  }

  void finish_frees(bool wait) {
    if (deferred_.empty()) return;
    for (const Block& block : deferred_.collect(wait)) {
      registry_.finish(block);
      give_back(block);
    }
  }

  static constexpr size_t kMaxListed = 256 << 10;

  Registry& registry_;
  std::atomic<bool> has_tree_{false};
  std::atomic<bool> needs_lock_{false};  // There may be a route or a deferred free.
  std::mutex mutex_;
  std::map<PoolId, PrivatePool> pools_;
  Routes routes_;
  Deferred deferred_;
};

}  // namespace vmpool_torch
