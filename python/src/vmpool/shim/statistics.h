// One device's figures for `torch.cuda.memory_stats`.
#pragma once

#include "common.h"

namespace vmpool_torch {

class Statistics {
  using Stat = c10::CachingAllocator::Stat;
  using StatArray = c10::CachingAllocator::StatArray;

 public:
  void add(const Block& block) {
    for (size_t kind : kinds(block.size())) {
      stats_.allocation[kind].increase(1);
      stats_.allocated_bytes[kind].increase(block.size());
      stats_.active[kind].increase(1);
      stats_.active_bytes[kind].increase(block.size());
      stats_.requested_bytes[kind].increase(block.requested);
    }
  }

  void free(const Block& block) {
    for (size_t kind : kinds(block.size())) {
      stats_.allocation[kind].decrease(1);
      stats_.allocated_bytes[kind].decrease(block.size());
    }
  }

  // The streams that used a freed block are done with it.
  void finish(const Block& block) {
    for (size_t kind : kinds(block.size())) {
      stats_.active[kind].decrease(1);
      stats_.active_bytes[kind].decrease(block.size());
      stats_.requested_bytes[kind].decrease(block.requested);
    }
  }

  // `asked` is the size that the segment's source was asked for.
  void add(const Segment& segment, size_t asked) {
    for (size_t kind : kinds(segment.size)) stats_.segment[kind].increase(1);
    (segment.is_users ? from_users_ : from_pool_).increase(asked);
  }

  void remove(const Segment& segment, size_t asked) {
    for (size_t kind : kinds(segment.size)) stats_.segment[kind].decrease(1);
    (segment.is_users ? from_users_ : from_pool_).decrease(asked);
  }

  void note_retry() { stats_.num_alloc_retries += 1; }
  void note_failure() { stats_.num_ooms += 1; }

  // These figures, with what only the pool knows.
  caching::DeviceStats with(const vmpool_stats& pool) {
    follow(stats_.inactive_split_bytes[kAll], pool.stranded_bytes);
    stats_.inactive_split_bytes[kLarge] = stats_.inactive_split_bytes[kAll];
    caching::DeviceStats out = stats_;
    out.max_split_size = -1;

    // What else lives in the pool, such as CuPy's arrays, is no more reusable than a tensor.
    Stat others = rest(pool.live_bytes, pool.peak_live_bytes, from_pool_);
    for (size_t kind : {kAll, kLarge}) {
      for (StatArray* bytes : {&out.allocated_bytes, &out.active_bytes, &out.requested_bytes}) {
        include((*bytes)[kind], others);
      }
      include(out.active_bytes[kind], rest(pool.waiting_bytes, 0, {}));
    }

    // Free memory serves any size, so all of it counts as large.
    Stat held = rest(pool.held_bytes, pool.peak_held_bytes, {});
    held.allocated = static_cast<int64_t>(pool.created_bytes) - created_before_;
    held.freed = held.allocated + held_before_ - held.current;
    include(held, from_users_);
    Stat small = out.reserved_bytes[kSmall] = out.active_bytes[kSmall];
    out.reserved_bytes[kAll] = held;
    held.current -= small.current;
    held.peak -= small.current;
    out.reserved_bytes[kLarge] = held;
    return out;
  }

  void reset_peaks() {
    for_each([](Stat& stat) { stat.reset_peak(); });
  }

  void reset_totals(const vmpool_stats& pool) {
    for_each([](Stat& stat) { stat.reset_accumulated(); });
    stats_.num_alloc_retries = stats_.num_ooms = 0;
    created_before_ = static_cast<int64_t>(pool.created_bytes);
    held_before_ = static_cast<int64_t>(pool.held_bytes);
  }

 private:
  static constexpr size_t kAll = 0, kSmall = 1, kLarge = 2;

  static std::array<size_t, 2> kinds(size_t size) {
    return {kAll, size <= kMaxSmall ? kSmall : kLarge};
  }

  // How far a figure and its peak exceed `part`.
  static Stat rest(size_t current, size_t peak, const Stat& part) {
    Stat rest;
    rest.increase(std::max<int64_t>(0, static_cast<int64_t>(current) - part.current));
    rest.peak = std::max<int64_t>(0, static_cast<int64_t>(peak) - part.peak);
    return rest;
  }

  static void include(Stat& sum, const Stat& part) {
    sum.current += part.current;
    sum.peak = std::max(sum.current, sum.peak + part.peak);
    sum.allocated += part.allocated;
    sum.freed += part.freed;
  }

  // For a figure that is seen only when it is read.
  static void follow(Stat& stat, size_t now) {
    auto before = static_cast<size_t>(stat.current);
    now > before ? stat.increase(now - before) : stat.decrease(before - now);
  }

  template <typename Step>
  void for_each(Step step) {
    for (StatArray* stats :
         {&stats_.allocation, &stats_.segment, &stats_.active, &stats_.allocated_bytes,
          &stats_.active_bytes, &stats_.inactive_split_bytes, &stats_.requested_bytes}) {
      for (Stat& stat : *stats) step(stat);
    }
    step(from_pool_);
    step(from_users_);
  }

  caching::DeviceStats stats_;
  Stat from_pool_, from_users_;
  int64_t created_before_ = 0, held_before_ = 0;  // At the last `reset_totals`.
};

}  // namespace vmpool_torch
