// The memory of one graph pool or `MemPool`.
//
// A block is usually a segment by itself, from a vmpool graph memory, and goes back there when it
// is freed: so the pool stitches as any other does. Two kinds of segment are *kept* instead, and
// cut up here: those from a user's allocator, and those that a checkpoint may have to bring back.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "ranges.h"
#include "registry.h"

namespace vmpool_torch {

class PrivatePool {
 public:
  using Source = std::shared_ptr<caching::CUDAAllocator>;

  int users = 0;
  bool lends = false;   // To other requests, when they would fail.
  bool splits = true;   // A kept segment may serve several blocks at once.
  Source users_source;  // Null if segments come from vmpool.

  PrivatePool(vmpool_pool* parent, Registry& registry, DeviceIndex device, PoolId id)
      : parent_(parent), registry_(registry), device_(device), id_(id) {}

  vmpool_graph_memory* memory() {
    vmpool_graph_memory* made = nullptr;
    if (!memory_) {
      check(vmpool_graph_memory_create(parent_, &made));
      memory_.reset(made, vmpool_graph_memory_destroy);
    }
    return memory_.get();
  }

  // Sets the block's address, which is null if memory has run out.
  void allocate(Block& block, cudaStream_t stream) {
    allocate_cached(block, stream);
    if (block.address != nullptr || !users_source) return;
    add_users_segment(users_segment_size(block.size()), stream, block.context);
    block.address = kept_.take(block.size(), stream, !splits);
  }

  // As `allocate`, but never asks the user's allocator.
  void allocate_cached(Block& block, cudaStream_t stream) {
    block.allocated_on = stream;
    block.address = kept_.take(block.size(), stream, !splits);
    if (block.address != nullptr || users_source) return;
    block.address = try_allocate([&](void** address) {
      return vmpool_graph_memory_alloc(memory(), block.size(), stream, address);
    });
    if (block.address == nullptr) return;
    lone_blocks_ += 1;
    registry_.add(lone_segment(block), block.context);
  }

  void free(const Block& block) {
    if (kept_.contains(block.address)) return kept_.give_back(block.address);
    lone_blocks_ -= 1;
    // If it has outlived its graph memory, vmpool would reuse it with no wait for other streams.
    memory_ ? release(lone_segment(block)) : keep(lone_segment(block));
  }

  // Makes sure that a live block can be restored.
  void keep(const Block& block) {
    if (kept_.contains(block.address)) return;
    lone_blocks_ -= 1;
    keep(lone_segment(block));
    restore(block);
  }

  void restore(const Block& block) {
    TORCH_CHECK(kept_.take_at(block.address, block.size()),
                "vmpool: the memory of this checkpoint is in use, or has been given back");
  }

  // Gives back all but the memory of live blocks. No graph may use the pool any more.
  void release_free_memory() {
    for (Ranges::Run run : kept_.runs()) {
      if (!kept_.remove(run)) continue;
      auto end = kept_segments_.lower_bound(run.start + run.size);
      for (auto segment = kept_segments_.find(run.start); segment != end;)
        release(kept_segments_.extract(segment++).mapped());
    }
    memory_.reset();
  }

  // Whether `release_free_memory` may have any to give.
  bool has_free_memory() const { return memory_ != nullptr || kept_.has_free(); }
  bool is_empty() const { return lone_blocks_ == 0 && kept_segments_.empty(); }
  std::vector<Ranges::Run> kept() const { return kept_.runs(); }

  Segment segment_of(const Block& block) {
    if (!kept_.contains(block.address)) return lone_segment(block);
    return std::prev(kept_segments_.upper_bound(block.address))->second;
  }

 private:
  // The sizes that PyTorch asks such an allocator for.
  static size_t users_segment_size(size_t size) {
    return size > kMaxSmall && size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
  }

  // Of a block that is a segment by itself.
  Segment lone_segment(const Block& block) const {
    return {block.address, block.size(), block.allocated_on, device_, id_};
  }

  // It adds none if the user's allocator has no memory.
  void add_users_segment(size_t size, cudaStream_t stream, const Context& context) {
    vmpool_complete_trims();
    Segment segment{nullptr, size, stream, device_, id_, true};
    {
      c10::cuda::CUDAStreamCaptureModeGuard even_in_a_capture(cudaStreamCaptureModeRelaxed);
      segment.address = static_cast<Address>(users_source->raw_alloc(size));
      if (segment.address == nullptr) return (void)cudaGetLastError();
    }
    registry_.add(segment, context);
    keep(segment);
  }

  // All of it starts out free.
  void keep(const Segment& segment) {
    kept_segments_.emplace(segment.address, segment);
    kept_.add({segment.address, segment.size, {segment.stream, segment.is_users ? ++serial_ : 0}});
  }

  void release(const Segment& segment) {
    registry_.remove(segment);
    segment.is_users ? users_source->raw_delete(segment.address)
                     : check(vmpool_free(segment.address));
  }

  vmpool_pool* parent_;
  Registry& registry_;
  DeviceIndex device_;
  PoolId id_;
  std::shared_ptr<vmpool_graph_memory> memory_;
  size_t lone_blocks_ = 0;  // The blocks that are segments by themselves.
  std::map<Address, Segment> kept_segments_;
  Ranges kept_;
  int serial_ = 0;  // Of the user's last segment. vmpool's all have 0, and so join each other.
};

}  // namespace vmpool_torch
