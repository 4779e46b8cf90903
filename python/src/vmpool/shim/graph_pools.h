// One device's CUDA graph pools: which exist, and which of them an allocation belongs to.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "check.h"

namespace vmpool_torch {

class GraphPools {
 public:
  using Memory = std::shared_ptr<vmpool_graph_memory>;
  using Filter = std::function<bool(cudaStream_t)>;

  // Starts a capture into the pool `id`, which gains one user. `filter` knows the capture's streams.
  void begin(vmpool_pool* parent, c10::MempoolId_t id, Filter filter) {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(find(id) == captures_.end(), "vmpool: a capture into this pool is already open");
    if (pools_.count(id) == 0) {
      vmpool_graph_memory* memory = nullptr;
      check(vmpool_graph_memory_create(parent, &memory));
      pools_[id].memory = Memory(memory, vmpool_graph_memory_destroy);
    }
    Pool& pool = pools_[id];
    pool.users += 1;
    captures_.push_back({id, std::move(filter), pool.memory});
    capturing_ = true;
  }

  void end(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto capture = find(id);
    TORCH_CHECK(capture != captures_.end(), "vmpool: no capture into this pool is open");
    captures_.erase(capture);
    capturing_ = !captures_.empty();
  }

  // Takes one user from the pool `id`.
  void release(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto pool = pools_.find(id);
    if (pool != pools_.end()) pool->second.users -= 1;
  }

  // Gives back the pools that have no users. A deleted graph may still be running, on any stream,
  // so this waits for the device. That would ruin a capture, so during one it does nothing.
  void sweep(c10::DeviceIndex device) {
    std::lock_guard lock(mutex_);
    if (capturing_) return;
    std::vector<Memory> unused;
    for (auto pool = pools_.begin(); pool != pools_.end();) {
      if (pool->second.users == 0) unused.push_back(pool->second.memory);
      pool = pool->second.users == 0 ? pools_.erase(pool) : std::next(pool);
    }
    if (unused.empty()) return;
    c10::cuda::CUDAGuard guard(device);
    c10::cuda::device_synchronize();
  }

  int users(c10::MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto pool = pools_.find(id);
    return pool == pools_.end() ? 0 : pool->second.users;
  }

  // The memory of the newest capture that `stream` takes part in, or null.
  Memory memory_for(cudaStream_t stream) {
    if (!capturing_) return nullptr;
    std::lock_guard lock(mutex_);
    auto capture = std::find_if(captures_.rbegin(), captures_.rend(),
                                [&](const Capture& open) { return open.filter(stream); });
    return capture == captures_.rend() ? nullptr : capture->memory;
  }

 private:
  struct Pool {
    Memory memory;
    int users = 0;
  };

  struct Capture {
    c10::MempoolId_t id;
    Filter filter;
    Memory memory;
  };

  std::vector<Capture>::iterator find(c10::MempoolId_t id) {
    return std::find_if(captures_.begin(), captures_.end(),
                        [&](const Capture& open) { return open.id == id; });
  }

  std::atomic<bool> capturing_{false};  // Keeps the mutex off the usual path.
  std::mutex mutex_;
  std::map<c10::MempoolId_t, Pool> pools_;
  std::vector<Capture> captures_;
};

}  // namespace vmpool_torch
