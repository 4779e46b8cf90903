// Freed blocks that wait for other streams which vmpool cannot wait for: those of another device,
// and any that used a block of a private pool.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <list>

#include "common.h"

namespace vmpool_torch {

class Deferred {
 public:
  void add(Block block) { waiting_.push_back({std::move(block), {}}); }
  bool empty() const { return waiting_.empty(); }

  // Returns the blocks whose recorded streams are done, which with `wait` is all. No capture may be
  // open.
  std::vector<Block> collect(bool wait) {
    c10::cuda::CUDAStreamCaptureModeGuard spare_other_captures(cudaStreamCaptureModeRelaxed);
    auto has_passed = [&](const Event& event) {
      cudaError_t status = wait ? cudaEventSynchronize(event.get()) : cudaEventQuery(event.get());
      if (status == cudaErrorNotReady) {
        (void)cudaGetLastError();
        return false;
      }
      C10_CUDA_CHECK(status);
      return true;
    };
    std::vector<Block> done;
    waiting_.remove_if([&](Waiting& waiting) {
      auto& [block, events] = waiting;
      while (events.size() < block.recorded_streams.size())
        events.push_back(record(block.recorded_streams[events.size()]));
      if (!std::all_of(events.begin(), events.end(), has_passed)) return false;
      done.push_back(std::move(block));
      return true;
    });
    return done;
  }

 private:
  using Event = std::shared_ptr<CUevent_st>;

  struct Waiting {
    Block block;
    std::vector<Event> events;  // For its recorded streams, in order.
  };

  static Event record(CUDAStream stream) {
    c10::cuda::CUDAGuard guard(stream.device_index());
    cudaEvent_t made = nullptr;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
    Event event(made, cudaEventDestroy);
    C10_CUDA_CHECK(cudaEventRecord(made, stream));
    return event;
  }

  std::list<Waiting> waiting_;
};

}  // namespace vmpool_torch
