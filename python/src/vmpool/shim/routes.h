// Which private pool an allocation belongs to, and the capture scopes that vmpool needs for that.
//
// PyTorch opens a *route* for each capture, but also while kernels really run: for `use_mem_pool`
// and for the warm-up of a compiled graph.
#pragma once

#include <list>
#include <thread>

#include "common.h"

namespace vmpool_torch {

class Routes {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  struct Destination {
    PoolId pool;
    cudaStream_t stream;  // The one to allocate on.
  };

  // Sends to `pool` what `filter` picks. `origin` is the current stream.
  void begin(PoolId pool, vmpool_graph_memory* memory, CUDAStream origin, Filter filter) {
    thread_local auto life = std::make_shared<char>();
    Route route{pool, memory, origin, std::move(filter), std::this_thread::get_id(), life};
    // Only a capture's filter refuses the current stream, since the capture has yet to begin.
    route.is_resumed = is_capturing(origin) && !has_scope(origin);
    route.is_capture = route.is_resumed || !route.filter(origin);
    if (route.is_capture && !route.must_avoid(origin)) admit(route, origin);
    routes_.push_front(std::move(route));
  }

  // False if no route to `pool` is open.
  bool end(PoolId pool) {
    auto is_to_pool = [&](const Route& route) { return route.pool == pool; };
    auto is_ours = [&](const Route& route) {
      return is_to_pool(route) && route.is_of_this_thread();
    };
    auto route = std::find_if(routes_.begin(), routes_.end(), is_ours);
    if (route == routes_.end()) route = std::find_if(routes_.begin(), routes_.end(), is_to_pool);
    if (route == routes_.end()) return false;
    routes_.erase(route);
    return true;
  }

  // The newest route that matches wins. The stream may have just joined a capture.
  Destination find(CUDAStream stream) {
    Destination found{kNoPool, stream};
    for (Route& route : routes_) {
      if (!route.filter(stream)) continue;
      if (found.pool == kNoPool) found.pool = route.pool;
      if (route.must_avoid(stream)) return {found.pool, stand_in_for(stream)};
      if (route.is_capture) admit(route, stream);
    }
    return found;
  }

  // Drops the routes of failed captures, which PyTorch ends late or never, and returns their pools.
  //
  // A failure shows when the stream no longer captures and its thread is back here or gone, or one
  // of its streams is `wanted` for another. Anyone else could not tell it from a capture to come.
  std::vector<PoolId> drop_failed(std::optional<cudaStream_t> wanted = {}) {
    std::vector<PoolId> pools;
    routes_.remove_if([&](const Route& route) {
      bool can_tell = route.is_of_this_thread() || route.thread_life.expired() ||
                      (wanted && route.scopes.count(*wanted) != 0);
      bool has_failed = route.is_capture && can_tell && !is_capturing(route.origin) &&
                        !route.filter(route.origin);
      if (has_failed) pools.push_back(route.pool);
      return has_failed;
    });
    return pools;
  }

  bool empty() const { return routes_.empty(); }

  bool has_capture() const {
    return std::any_of(routes_.begin(), routes_.end(),
                       [](auto& route) { return route.is_capture; });
  }

 private:
  struct Route {
    PoolId pool;
    vmpool_graph_memory* memory;
    cudaStream_t origin;
    Filter filter;
    std::thread::id thread;
    std::weak_ptr<void> thread_life;  // Expires with that thread.
    bool is_capture = false;
    bool is_resumed = false;  // It began in mid-capture, as for a conditional node.
    std::map<cudaStream_t, std::shared_ptr<vmpool_capture_scope>> scopes;

    bool is_of_this_thread() const { return thread == std::this_thread::get_id(); }

    // The stream of a conditional node's body is destroyed long before the pool.
    bool must_avoid(CUDAStream stream) const { return is_resumed && is_external(stream); }
  };

  static bool is_capturing(cudaStream_t stream) {
    cudaStreamCaptureStatus status{};
    C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
    return status != cudaStreamCaptureStatusNone;
  }

  bool has_scope(cudaStream_t stream) const {
    auto has_it = [&](const Route& route) { return route.scopes.count(stream) != 0; };
    return std::any_of(routes_.begin(), routes_.end(), has_it);
  }

  void admit(Route& route, cudaStream_t stream) {
    if (has_scope(stream)) return;
    vmpool_capture_scope* scope = nullptr;
    check(vmpool_capture_scope_open(route.memory, stream, &scope));
    route.scopes[stream].reset(scope, vmpool_capture_scope_close);
  }

  // An idle stream that lasts. In a capture nothing runs, so its memory is as good as any.
  cudaStream_t stand_in_for(cudaStream_t stream) {
    cudaStream_t& stand_in = stand_ins_[stream];
    if (stand_in == nullptr)
      C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stand_in, cudaStreamNonBlocking));
    return stand_in;
  }

  std::list<Route> routes_;  // Newest first.
  std::map<cudaStream_t, cudaStream_t> stand_ins_;
};

}  // namespace vmpool_torch
