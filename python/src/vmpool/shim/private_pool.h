// The memory of one graph pool or `MemPool`.
//
// A block is usually a segment by itself, from a vmpool graph memory, and goes back there when it
// is freed: so the pool stitches as any other does. Two kinds of segment are *kept* instead, and
// cut up here: those from a user's allocator, and those that a checkpoint may have to bring back.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>

#include "books.h"
#include "put_off.h"
#include "ranges.h"

namespace vmpool_torch {

class PrivatePool {
 public:
  using Source = std::shared_ptr<caching::CUDAAllocator>;

  int users = 0;
  bool lends = false;   // To other requests, when they would fail.
  bool splits = true;   // A kept segment may serve several blocks at once.
  Source users_source;  // Null if segments come from vmpool.

  PrivatePool(vmpool_pool* parent, Books& books, DeviceIndex device, PoolId id)
      : parent_(parent), books_(books), device_(device), id_(id) {}

  vmpool_graph_memory* memory() {
    vmpool_graph_memory* made = nullptr;
    if (!memory_) {
      check(vmpool_graph_memory_create(parent_, &made));
      memory_.reset(made, vmpool_graph_memory_destroy);
    }
    return memory_.get();
  }

  // Null if memory has run out.
  Address allocate(size_t size, cudaStream_t stream, const Context& context) {
    if (Address kept = kept_.take(size, stream, !splits)) return kept;
    Segment segment{nullptr, size, stream, device_, id_, users_source != nullptr};
    if (segment.is_users) {
      vmpool_complete_trims();
      c10::cuda::CUDAStreamCaptureModeGuard even_in_a_capture(cudaStreamCaptureModeRelaxed);
      segment.size = users_segment_size(size);
      segment.address = static_cast<Address>(users_source->raw_alloc(segment.size));
      if (segment.address == nullptr) (void)cudaGetLastError();
    } else {
      segment.address = try_allocate(
          [&](void** block) { return vmpool_graph_memory_alloc(memory(), size, stream, block); });
    }
    if (segment.address == nullptr) return nullptr;
    segments_.emplace(segment.address, segment);
    books_.add(segment, context);
    if (!segment.is_users) return segment.address;
    kept_.add({segment.address, segment.size, {stream, ++serial_}});
    return kept_.take(size, stream, !splits);
  }

  // As `allocate`, but never asks the user's allocator.
  Address allocate_cached(size_t size, cudaStream_t stream, const Context& context) {
    return users_source ? kept_.take(size, stream, !splits) : allocate(size, stream, context);
  }

  void free(Address block) {
    if (kept_.contains(block)) return kept_.give_back(block);
    if (memory_) return release(segments_.find(block));
    // It has outlived its graph memory, so vmpool would reuse it with no wait for other streams.
    const Segment& segment = segments_.at(block);
    kept_.add({block, segment.size, {segment.stream, 0}});
  }

  // Makes sure that a live block can be restored.
  void keep(const Block& block) {
    if (kept_.contains(block.address)) return;
    kept_.add({block.address, block.size(), {segments_.at(block.address).stream, 0}});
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
      auto end = segments_.lower_bound(run.start + run.size);
      for (auto segment = segments_.find(run.start); segment != end;) release(segment++);
    }
    memory_.reset();
  }

  // Whether `release_free_memory` may have any to give.
  bool has_free_memory() const { return memory_ != nullptr || kept_.has_free(); }
  bool is_empty() const { return segments_.empty(); }
  std::vector<Ranges::Run> kept() const { return kept_.runs(); }

  const Segment& segment_around(Address block) const {
    return std::prev(segments_.upper_bound(block))->second;
  }

 private:
  using Segments = std::map<Address, Segment>;

  // The sizes that PyTorch asks such an allocator for.
  static size_t users_segment_size(size_t size) {
    return size > kMaxSmall && size < 10 * kMiB ? 20 * kMiB : round_up(size, 2 * kMiB);
  }

  void release(Segments::iterator found) {
    Segment segment = segments_.extract(found).mapped();
    books_.remove(segment);
    segment.is_users ? users_source->raw_delete(segment.address)
                     : check(vmpool_free(segment.address));
  }

  vmpool_pool* parent_;
  Books& books_;
  DeviceIndex device_;
  PoolId id_;
  std::shared_ptr<vmpool_graph_memory> memory_;
  Segments segments_;
  Ranges kept_;
  int serial_ = 0;  // Of the user's last segment. vmpool's all have 0, and so join each other.
};

}  // namespace vmpool_torch
