// The memory of one graph pool or `MemPool`.
//
// A block is usually a segment by itself, from a vmpool graph memory, and goes back there when it
// is freed: so the pool stitches as any other does. Two kinds of segment are *kept* instead, and
// cut up here: those from a user's allocator, and those that a checkpoint may have to bring back.
#pragma once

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

  // Sets the block's address, which is null if memory has run out. It never asks the user's
  // allocator: see `add_users_segment`.
  void allocate(Block& block, cudaStream_t stream) {
    block.allocated_on = stream;
    block.tag = users_source ? nullptr : vmpool_get_tag();
    // vmpool refuses memory that sleeps, but kept memory would be handed out without asking it.
    bool is_asleep = !users_source && kept_.has_free() && vmpool_is_own_tag_asleep(parent_);
    block.address = is_asleep ? nullptr : kept_.take(block.size(), stream, !splits, block.tag);
    if (block.address != nullptr || users_source) return;
    block.address = try_allocate([&](void** address) {
      return vmpool_graph_memory_alloc(memory(), block.size(), stream, address);
    });
    if (block.address == nullptr) return;
    lone_blocks_ += 1;
    registry_.add(lone_segment(block), block.context);
  }

  // The sizes that PyTorch asks a user's allocator for.
  static size_t users_segment_size(size_t size) {
    return size > kMaxSmall && size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
  }

  // Takes over memory that `source` has just given.
  void add_users_segment(Source source, const Segment& segment, const Context& context) {
    users_source = std::move(source);
    registry_.add(segment, context);
    keep(segment, nullptr);
  }

  void free(const Block& block) {
    if (kept_.contains(block.address)) return kept_.give_back(block.address);
    lone_blocks_ -= 1;
    // If it has outlived its graph memory, vmpool would reuse it with no wait for other streams.
    memory_ ? release(lone_segment(block)) : keep(lone_segment(block), block.tag);
  }

  // Makes sure that a live block can be restored.
  void keep(const Block& block) {
    if (kept_.contains(block.address)) return;
    lone_blocks_ -= 1;
    keep(lone_segment(block), block.tag);
    restore(block);
  }

  void restore(const Block& block) {
    TORCH_CHECK(kept_.take_at(block.address, block.size()),
                "vmpool: the memory of this checkpoint is in use, or has been given back");
  }

  // Gives back all but the memory of live blocks. No graph may use the pool any more. Returns the
  // segments that the caller must give to `users_source`.
  std::vector<Address> release_free_memory() {
    std::vector<Address> users_segments;
    for (Ranges::Run run : kept_.runs()) {
      if (!kept_.remove(run)) continue;
      auto end = kept_segments_.lower_bound(run.start + run.size);
      for (auto segment = kept_segments_.find(run.start); segment != end;) {
        Segment gone = kept_segments_.extract(segment++).mapped();
        release(gone);
        if (gone.is_users) users_segments.push_back(gone.address);
      }
    }
    memory_.reset();
    return users_segments;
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
  // Of a block that is a segment by itself.
  Segment lone_segment(const Block& block) const {
    return {block.address, block.size(), block.allocated_on, device_, id_};
  }

  // All of it starts out free.
  void keep(const Segment& segment, const char* tag) {
    kept_segments_.emplace(segment.address, segment);
    int serial = segment.is_users ? ++serial_ : 0;
    kept_.add({segment.address, segment.size, {segment.stream, serial, tag}});
  }

  void release(const Segment& segment) {
    registry_.remove(segment);
    if (!segment.is_users) check(vmpool_free(segment.address));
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
