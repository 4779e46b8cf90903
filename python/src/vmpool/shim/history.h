// The events that `torch.cuda.memory._record_memory_history` keeps, and that NCCL listens to.
#pragma once

#include <deque>

#include "common.h"

namespace vmpool_torch {

// The caller holds the registry's lock for every method but `gather`.
class History {
 public:
  using Entry = caching::TraceEntry;
  using Annotation = decltype(caching::SnapshotInfo::external_annotations)::value_type;
  using When = caching::RecordContext;

  struct Settings {
    bool is_on = false;
    size_t capacity = 1;
    std::vector<Entry::Action> skipped;
  };

  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;

  explicit History(size_t devices) : entries_(devices) {}

  void configure(Settings settings, caching::CreateContextFn gatherer, When when, bool clear) {
    settings_ = std::move(settings);
    gatherer_ = gatherer;
    when_ = settings_.is_on ? when : When::NEVER;
    if (settings_.is_on && !clear) return;
    for (auto& entries : entries_) entries.clear();
    annotations_.clear();
  }

  bool is_on() const { return settings_.is_on; }
  bool is_tracked() const { return !trackers_.empty(); }
  void add_tracker(caching::AllocatorTraceTracker tracker) {
    trackers_.push_back(std::move(tracker));
  }

  // The caller's stack, if events of this level have one. It may take the GIL, so hold no lock.
  Context gather(When level) const {
    caching::CreateContextFn gatherer = when_ >= level ? gatherer_.load() : nullptr;
    return gatherer != nullptr ? gatherer() : nullptr;
  }

  void record(Entry::Action action, const Segment& place, size_t size, const Context& context) {
    if (C10_UNLIKELY(is_on() || is_tracked())) write(action, place, size, context);
  }

  void annotate(DeviceIndex device, const std::vector<std::pair<std::string, std::string>>& notes) {
    if (!is_on()) return;
    Annotation entry(device, 0);
    entry.time_.t_ = microseconds();
    for (const auto& [name, value] : notes) entry.recordUserMetadata(name, value);
    push(annotations_, std::move(entry));
  }

  void copy_to(caching::SnapshotInfo& snapshot, DeviceIndex device) const {
    snapshot.device_traces[device].assign(entries_[device].begin(), entries_[device].end());
    snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
  }

 private:
  static time_t microseconds() { return c10::getTime() / 1000; }

  C10_NOINLINE void write(Entry::Action action, const Segment& place, size_t size,
                          Context context) {
    Entry entry(action, place.device, reinterpret_cast<size_t>(place.address), size, place.stream,
                place.pool, c10::getApproximateTime(), when_ >= When::ALLOC ? context : nullptr,
                compile_contexts.empty() ? "N/A" : compile_contexts.back());
#if TORCH_MINOR >= 10
    entry.user_metadata_ = user_metadata;
#endif
    if (!place.is_users && (action == Entry::SEGMENT_ALLOC || action == Entry::SEGMENT_FREE)) {
      // vmpool's segments may join their neighbours, as expandable ones do. The viewer must know.
      // Trackers hear nothing of them, since NCCL's would register them.
      entry.action_ = action == Entry::SEGMENT_ALLOC ? Entry::SEGMENT_MAP : Entry::SEGMENT_UNMAP;
    } else {
      for (const auto& tracker : trackers_) tracker(entry);
    }
    entry.time_.t_ = microseconds();
    const auto& skipped = settings_.skipped;
    if (is_on() && std::count(skipped.begin(), skipped.end(), entry.action_) == 0) {
      push(entries_[place.device], std::move(entry));
    }
  }

  template <typename Item>
  void push(std::deque<Item>& items, Item item) {
    items.push_back(std::move(item));
    while (items.size() > std::max<size_t>(settings_.capacity, 1)) items.pop_front();
  }

  Settings settings_;
  std::atomic<caching::CreateContextFn> gatherer_{nullptr};
  std::atomic<When> when_{When::NEVER};
  std::vector<std::deque<Entry>> entries_;  // For each device.
  std::deque<Annotation> annotations_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
};

}  // namespace vmpool_torch
