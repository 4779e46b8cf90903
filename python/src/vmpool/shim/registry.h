// Every block that PyTorch has, with the statistics and the history that follow from them.
//
// Each `Block` has a slot here, and vmpool's table of blocks leads from its address to that slot.
#pragma once

#include <deque>
#include <mutex>

#include "history.h"
#include "internal.h"
#include "statistics.h"

namespace vmpool_torch {

// Its lock is the last of the shim's that anyone takes, and covers the blocks too. It is held for
// calls on vmpool's table, but never while memory is allocated or freed, or the driver is called.
class Registry {
  using Entry = History::Entry;
  using Lock = std::lock_guard<std::mutex>;

 public:
  explicit Registry(size_t devices) : statistics_(devices), history_(devices) {}

  Context gather(History::When level) const { return history_.gather(level); }

  void add(Block&& block) {
    Lock lock(mutex_);
    if (block.pool == kNoPool) note_added(block.as_segment(), block.requested, block.context);
    statistics_[block.device].add(block);
    history_.record(Entry::ALLOC, block.as_segment(), block.requested, block.context);
    if (spare_slots_.empty()) spare_slots_.push_back(&slots_.emplace_back());
    Block& slot = *spare_slots_.back();
    spare_slots_.pop_back();
    slot = std::move(block);
    check(vmpool_set_user_data(slot.address, &slot));
  }

  // Notes a free, and returns the block. One with recorded streams stays here until `finish`.
  Block free(void* address, const Context& context) {
    Lock lock(mutex_);
    Block& block = find(address);
    block.is_freed = true;
    if (context) block.context = context;
    statistics_[block.device].free(block);
    history_.record(Entry::FREE_REQUESTED, block.as_segment(), block.requested, block.context);
    if (!block.recorded_streams.empty()) return block;
    return remove(block);
  }

  void finish(const Block& block) {
    Lock lock(mutex_);
    remove(*static_cast<Block*>(vmpool_get_user_data(block.address)));
  }

  // The segments of private pools, which come and go apart from their blocks.
  void add(const Segment& segment, const Context& context) {
    Lock lock(mutex_);
    note_added(segment, segment.size, context);
  }

  void remove(const Segment& segment) {
    Lock lock(mutex_);
    note_removed(segment, segment.size, nullptr);
  }

  // The live block at `address`.
  Block get(const void* address) {
    Lock lock(mutex_);
    return find(address);
  }

  // Where the live block that contains `address` was allocated, if that is known.
  Context context_at(const void* address) {
    Lock lock(mutex_);
    for (const Block& block : slots_) {
      if (!block.is_freed && block.address <= address && address < block.address + block.size())
        return block.context;
    }
    return nullptr;
  }

  // Notes that `stream` uses a block. False if it is for vmpool to wait for that stream.
  bool record_stream(void* address, CUDAStream stream) {
    Lock lock(mutex_);
    Block& block = find(address);
    bool is_same_device = stream.device_index() == block.device;
    if (is_same_device && stream.stream() == block.stream) return true;
    if (is_same_device && block.pool == kNoPool) return false;
    if (std::count(block.recorded_streams.begin(), block.recorded_streams.end(), stream) == 0)
      block.recorded_streams.push_back(stream);
    return true;
  }

  // The live blocks of a private pool.
  std::vector<Block> live_in(DeviceIndex device, PoolId pool) {
    Lock lock(mutex_);
    std::vector<Block> live;
    for (const Block& block : slots_) {
      if (block.device == device && block.pool == pool && !block.is_freed) live.push_back(block);
    }
    return live;
  }

  // Calls `look` with all blocks by address and with the history, as they are at one moment.
  template <typename Look>
  void inspect(Look look) {
    Lock lock(mutex_);
    std::vector<const Block*> blocks;
    for (const Block& block : slots_) {
      if (block.address != nullptr) blocks.push_back(&block);
    }
    std::sort(blocks.begin(), blocks.end(),
              [](auto* a, auto* b) { return a->address < b->address; });
    look(blocks, history_);
  }

  template <typename Step>
  auto with_statistics(DeviceIndex device, Step step) {
    Lock lock(mutex_);
    return step(statistics_[device]);
  }

  template <typename Step>
  auto with_history(Step step) {
    Lock lock(mutex_);
    return step(history_);
  }

 private:
  // The slot of the live block at `address`. From `remove` until `vmpool_free`, the table still
  // leads to a block's old slot, which another block may have by then.
  Block& find(const void* address) {
    auto* block = static_cast<Block*>(vmpool_get_user_data(address));
    TORCH_CHECK(block != nullptr && block->address == address && !block->is_freed,
                "vmpool: invalid device pointer: no live block starts at ", address);
    return *block;
  }

  // Takes a freed block out of its slot, once no stream needs it.
  Block remove(Block& slot) {
    statistics_[slot.device].finish(slot);
    history_.record(Entry::FREE_COMPLETED, slot.as_segment(), slot.requested, slot.context);
    if (slot.pool == kNoPool) {
      note_removed(slot.as_segment(), slot.requested, slot.context);
    } else {
      vmpool_clear_user_data(slot.address);  // A private pool may never call `vmpool_free` on it.
    }
    spare_slots_.push_back(&slot);
    Block block = std::move(slot);
    slot.address = nullptr;
    return block;
  }

  void note_added(const Segment& segment, size_t asked, const Context& context) {
    statistics_[segment.device].add(segment, asked);
    history_.record(Entry::SEGMENT_ALLOC, segment, segment.size, context);
  }

  void note_removed(const Segment& segment, size_t asked, const Context& context) {
    statistics_[segment.device].remove(segment, asked);
    history_.record(Entry::SEGMENT_FREE, segment, segment.size, context);
  }

  std::mutex mutex_;
  std::deque<Block> slots_;  // They never move. A spare one has a freed block with no address.
  std::vector<Block*> spare_slots_;
  std::vector<Statistics> statistics_;
  History history_;
};

}  // namespace vmpool_torch
