// Describes one device's memory as PyTorch's snapshots do: segments, each tiled by its blocks.
#pragma once

#include <map>

#include "device.h"

namespace vmpool_torch {

class Snapshot {
 public:
  // A stretch that blocks may lie in. Add all of these before the blocks.
  void add(const Segment& segment, int serial = 0) {
    caching::SegmentInfo& info = segments_[segment.address];
    info.device = segment.device;
    info.address = reinterpret_cast<size_t>(segment.address);
    info.total_size = segment.size;
    info.stream = segment.stream;
    info.is_large = segment.size > (segment.is_users ? 2 * kMiB : kMaxSmall);
    info.is_expandable = !segment.is_users;
    info.owner_private_pool_id = segment.pool;
#if TORCH_MINOR >= 11
    info.registration_counter = serial;
#endif
    if (!segment.is_users) from_pool_ += segment.size;
  }

  // Blocks come by address. One that lies in no segment gets its own.
  void add(const Block& block) {
    auto after = segments_.upper_bound(block.address);
    if (after == segments_.begin() || end_of(std::prev(after)) <= block.address)
      add(block.as_segment());
    auto& [start, segment] = *std::prev(segments_.upper_bound(block.address));
    pad(segment, block.address - start);
    caching::BlockInfo& info = segment.blocks.emplace_back();
    info.size = block.size();
    info.requested_size = block.requested;
    info.allocated = !block.is_freed;
    info.active = true;
    info.context_when_allocated = block.context;
    segment.requested_size += block.requested;
    segment.allocated_size += info.allocated ? info.size : 0;
    segment.active_size += info.size;
    tiled_[&segment] += info.size;
  }

  // Free memory has no shape, since any of it serves any request. So it is one segment, at 0.
  void add_cache(DeviceIndex device, size_t held) {
    if (held > from_pool_) add(Segment{nullptr, held - from_pool_, nullptr, device});
  }

  void move_to(std::vector<caching::SegmentInfo>& out) {
    for (auto& [_, segment] : segments_) {
      pad(segment, segment.total_size);
      out.push_back(std::move(segment));
    }
  }

 private:
  using Segments = std::map<Address, caching::SegmentInfo>;

  static Address end_of(Segments::iterator segment) {
    return segment->first + segment->second.total_size;
  }

  // Fills the segment with a free block up to `offset`.
  void pad(caching::SegmentInfo& segment, size_t offset) {
    size_t gap = offset - std::exchange(tiled_[&segment], offset);
    if (gap > 0) segment.blocks.emplace_back().size = gap;
  }

  Segments segments_;
  std::unordered_map<const caching::SegmentInfo*, size_t> tiled_;
  size_t from_pool_ = 0;
};

// Adds the segments of `device` to `info`: all, or those of the pool `only`. vmpool holds `held`.
inline void describe(Device& device, Registry& registry, PoolId only, size_t held,
                     caching::SnapshotInfo& info, bool with_history) {
  auto is_wanted = [&](PoolId id) { return only == kNoPool || only == id; };
  Snapshot snapshot;
  device.inspect([&](const std::map<PoolId, PrivatePool>& pools) {
    for (const auto& [id, pool] : pools) {
      for (auto [start, size, family] : is_wanted(id) ? pool.kept() : std::vector<Ranges::Run>()) {
        auto stream = static_cast<cudaStream_t>(family.stream);
        snapshot.add({start, size, stream, device.index, id, family.serial != 0}, family.serial);
      }
    }
    registry.inspect([&](const std::vector<const Block*>& blocks, const History& history) {
      for (const Block* block : blocks) {
        if (block->device == device.index && is_wanted(block->pool)) snapshot.add(*block);
      }
      if (only == kNoPool) snapshot.add_cache(device.index, held);
      if (with_history) history.copy_to(info, device.index);
    });
  });
  snapshot.move_to(info.segments);
}

}  // namespace vmpool_torch
