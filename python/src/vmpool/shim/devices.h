// All devices' memory: the way of an allocation and a free, and what happens when memory runs out.
#pragma once

#include "device.h"

namespace vmpool_torch {

class Devices {
 public:
  Registry registry;

  Devices(vmpool_pool* const* pools, size_t count) : registry(count) {
    for (size_t index = 0; index < count; ++index) {
      devices_.push_back(std::make_unique<Device>(pools[index], index, registry));
    }
  }

  // Says how many of the devices exist. The pools of the others are never opened.
  void set_count(size_t count) { count_ = std::min(count, devices_.size()); }

  c10::ArrayRef<std::unique_ptr<Device>> all() const { return {devices_.data(), count_.load()}; }

  Device& at(DeviceIndex index) const {
    TORCH_CHECK(index >= 0 && static_cast<size_t>(index) < devices_.size(),
                "vmpool: there is no device ", static_cast<int>(index));
    return *devices_[index];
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

  void* allocate(CUDAStream stream, size_t size) {
    if (size == 0) return nullptr;
    Block block{nullptr, size, handle_of(stream), stream.device_index()};
    block.context = registry.gather(When::STATE);
    at(block.device).place(block, stream);
    if (C10_UNLIKELY(block.address == nullptr)) retry_or_throw(block, stream);
    registry.add(std::move(block));  // That takes only the context, and leaves the figures.
    if (c10::memoryProfilingEnabled()) profile(block, 1);
    return block.address;
  }

  void free(void* address) {
    Block block = registry.free(address, registry.gather(When::ALL));
    at(block.device).free(block);
    if (c10::memoryProfilingEnabled()) profile(block, -1);
  }

  Segment segment_of(const Block& block) {
    if (block.pool == kNoPool) return block.as_segment();
    auto find = [&](PrivatePool& pool) { return pool.segment_of(block); };
    return at(block.device).with_pool(block.pool, find);
  }

  // What is missing may be with deleted graphs, with other streams, or with other processes.
  void make_room(DeviceIndex index) {
    collect_sent_tensors();
    at(index).sweep();
  }

  // Frees the tensors that were dropped here while their receivers still had them, if they no
  // longer do.
  static void collect_sent_tensors() {
    auto* callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto& name : callbacks->Keys()) callbacks->Create(name)->Execute();
  }

  void add_observer(caching::OutOfMemoryObserver observer) {
    std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
  }

  vmpool_stats pool_stats(DeviceIndex index) {
    vmpool_stats out{sizeof out};
    check(vmpool_get_stats(at(index).pool, &out));
    return out;
  }

  caching::DeviceStats torch_stats(DeviceIndex index) {
    vmpool_stats pool = pool_stats(index);
    return registry.with_statistics(index, [&](Statistics& it) { return it.with(pool); });
  }

  // The card's free and total bytes.
  static std::pair<size_t, size_t> card(DeviceIndex index) {
    c10::cuda::CUDAGuard guard(index);
    std::pair<size_t, size_t> bytes;
    C10_CUDA_CHECK(cudaMemGetInfo(&bytes.first, &bytes.second));
    return bytes;
  }

 private:
  using When = History::When;

  C10_NOINLINE void retry_or_throw(Block& block, CUDAStream stream) {
    Device& device = at(block.device);
    registry.with_statistics(block.device, [](Statistics& it) { it.note_retry(); });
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
    registry.with_statistics(block.device, [](Statistics& it) { it.note_failure(); });
    registry.with_history([&](History& history) {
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
    C10_THROW_ERROR(OutOfMemoryError, message(block, cause));
  }

  // It starts as PyTorch's does, since libraries that retry with a smaller batch look for that.
  static std::string message(const Block& block, const std::string& cause) {
    size_t but = cause.find(", but ");  // The pool's own message starts with the size too.
    return c10::str("CUDA out of memory. Tried to allocate ", in_units(block.requested),
                    but == cause.npos ? ", but " + cause : cause.substr(but),
                    ". This is vmpool, on GPU ", static_cast<int>(block.device), ".");
  }

  // Allocated and reserved bytes.
  std::pair<size_t, size_t> totals(DeviceIndex index) {
    caching::DeviceStats figures = torch_stats(index);
    return {figures.allocated_bytes[0].current, figures.reserved_bytes[0].current};
  }

  C10_NOINLINE void profile(const Block& block, int64_t sign) {
    auto [allocated, reserved] = totals(block.device);
    c10::reportMemoryUsageToProfiler(block.address, sign * static_cast<int64_t>(block.size()),
                                     allocated, reserved, c10::Device(c10::kCUDA, block.device));
  }

  std::vector<std::unique_ptr<Device>> devices_;
  std::atomic<size_t> count_{0};
  std::mutex observers_mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace vmpool_torch
