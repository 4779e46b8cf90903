// Every block that PyTorch has, with the statistics and the history that follow from them.
//
// Each `Block` is on the heap, and is found by its address in vmpool's table of blocks.
#pragma once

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

  void add(const Block& block) {
    Lock lock(mutex_);
    if (block.pool == kNoPool) note_added(block.as_segment(), block.requested, block.context);
    statistics_[block.device].add(block);
    history_.record(Entry::ALLOC, block.as_segment(), block.requested, block.context);
    put(std::make_unique<Block>(block));
  }

  // Notes a free, and returns the block. One with recorded streams stays here until `finish`.
  Block free(void* address, const Context& context) {
    Lock lock(mutex_);
    std::unique_ptr<Block> block = take(address);
    if (C10_UNLIKELY(block == nullptr || block->is_freed)) {
      if (block != nullptr) put(std::move(block));
      refuse(address);
    }
    block->is_freed = true;
    if (context) block->context = context;
    statistics_[block->device].free(*block);
    history_.record(Entry::FREE_REQUESTED, block->as_segment(), block->requested, block->context);
    if (block->recorded_streams.empty()) {
      note_finished(*block);
    } else {
      put(std::make_unique<Block>(*block));
    }
    return std::move(*block);
  }

  void finish(const Block& block) {
    Lock lock(mutex_);
    note_finished(*take(block.address));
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
    for (const Block* block : all()) {
      bool is_inside = block->address <= address && address < block->address + block->size();
      if (is_inside && !block->is_freed) return block->context;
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
    for (const Block* block : all()) {
      if (block->device == device && block->pool == pool && !block->is_freed)
        live.push_back(*block);
    }
    return live;
  }

  // Calls `look` with all blocks by address and with the history, as they are at one moment.
  template <typename Look>
  void inspect(Look look) {
    Lock lock(mutex_);
    std::vector<const Block*> blocks = all();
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
  void put(std::unique_ptr<Block> block) {
    check(vmpool_set_user_data(block->address, block.get()));
    block.release();
    count_ += 1;
  }

  // Null if there is none.
  std::unique_ptr<Block> take(const void* address) {
    std::unique_ptr<Block> block(static_cast<Block*>(vmpool_take_user_data(address)));
    count_ -= block != nullptr;
    return block;
  }

  Block& find(const void* address) {
    auto* block = static_cast<Block*>(vmpool_get_user_data(address));
    if (block == nullptr || block->is_freed) refuse(address);
    return *block;
  }

  [[noreturn]] static void refuse(const void* address) {
    C10_THROW_ERROR(Error,
                    c10::str("vmpool: invalid device pointer: no live block starts at ", address));
  }

  // The live blocks, and the freed ones that are not finished.
  std::vector<const Block*> all() const {
    std::vector<void*> data(count_);
    data.resize(vmpool_list_user_data(data.data(), data.size()));
    std::vector<const Block*> blocks;
    for (void* block : data) blocks.push_back(static_cast<Block*>(block));
    return blocks;
  }

  void note_finished(const Block& block) {
    statistics_[block.device].finish(block);
    history_.record(Entry::FREE_COMPLETED, block.as_segment(), block.requested, block.context);
    if (block.pool == kNoPool) note_removed(block.as_segment(), block.requested, block.context);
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
  size_t count_ = 0;  // Of the blocks in the table.
  std::vector<Statistics> statistics_;
  History history_;
};

}  // namespace vmpool_torch
