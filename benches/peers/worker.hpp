// The timed loops, the same for every peer. workers.py describes the requests and the replies.
//
// A peer is a class with:
//   Peer(size_t limit)                        empty, and holding at most `limit` bytes unless 0
//   void* allocate(size_t, CUstream)          throws std::bad_alloc when out of memory
//   void free(void*, size_t, CUstream)
//   size_t peak_held()                        0 if it takes its whole budget up front
//   void introduce(CUstream)                  optional: called for a stream before it is timed
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <fstream>
#include <future>
#include <iostream>
#include <latch>
#include <span>
#include <sstream>
#include <thread>
#include <vector>

#include "driver.hpp"

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

struct Op {
  uint64_t bytes;  // 0 frees the slot
  uint32_t slot, stream;
};

struct Block {
  void* pointer = nullptr;
  size_t bytes;
  CUstream stream;
};

struct Trace {
  std::vector<Op> ops;
  uint32_t slots = 0, streams = 0;

  explicit Trace(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    for (Op op; file.read(reinterpret_cast<char*>(&op), sizeof op);) {
      ops.push_back(op);
      slots = std::max(slots, op.slot + 1);
      streams = std::max(streams, op.stream + 1);
    }
    if (ops.empty()) throw std::runtime_error("cannot read " + path);
  }
};

// Streams last as long as the process, since peers remember them by handle.
inline std::vector<CUstream> streams(size_t count) {
  static std::vector<CUstream> all;
  while (all.size() < count) CU(cuStreamCreate, &all.emplace_back(), CU_STREAM_NON_BLOCKING);
  return {all.begin(), all.begin() + count};
}

// The kernel of touch.ptx.
class Touch {
 public:
  explicit Touch(const char* path) {
    CUmodule module;
    CU(cuModuleLoad, &module, path);
    CU(cuModuleGetFunction, &kernel_, module, "touch");
    (*this)(Block{nullptr, 0, nullptr});  // The driver finishes loading at the first launch.
    CU(cuCtxSynchronize);
  }

  void operator()(Block block) const {
    uint64_t words = block.bytes / 16;
    void* arguments[] = {&block.pointer, &words};
    const unsigned groups = std::min<uint64_t>(words / 256 + 1, 1024);
    CU(cuLaunchKernel, kernel_, groups, 1, 1, 256, 1, 1, 0, block.stream, arguments, nullptr);
  }

 private:
  CUfunction kernel_;
};

// One thread's way through a trace. Frees what is left when an allocation fails.
template <class Peer>
class Replay {
 public:
  Replay(Peer& peer, const Trace& trace, std::vector<CUstream> streams)
      : peer_(peer), ops_(trace.ops), streams_(std::move(streams)), blocks_(trace.slots) {
    if constexpr (requires { peer.introduce(CUstream{}); }) {
      for (CUstream stream : streams_) peer.introduce(stream);
    }
  }

  ~Replay() {
    for (Block& block : blocks_) {
      if (block.pointer != nullptr) release(block);
    }
  }

  void pass(auto&& use) {
    for (const Op& op : ops_) {
      Block& block = blocks_[op.slot];
      if (op.bytes == 0) {
        release(block);
      } else {
        CUstream stream = streams_[op.stream];
        block = {peer_.allocate(op.bytes, stream), op.bytes, stream};
        use(block);
      }
    }
  }

  void pass() { pass([](Block) {}); }

 private:
  void release(Block& block) {
    peer_.free(block.pointer, block.bytes, block.stream);
    block.pointer = nullptr;
  }

  Peer& peer_;
  std::span<const Op> ops_;
  std::vector<CUstream> streams_;
  std::vector<Block> blocks_;
};

// Peak bytes held, then for each pass the seconds until the host is done and until the GPU is.
// Passes take the traces of `paths`, which tabs separate, in turn.
template <class Peer>
std::vector<double> time_passes(const std::string& paths, size_t limit, int passes,
                                const Touch* touch) {
  std::vector<Trace> traces;
  std::istringstream list(paths);
  for (std::string path; std::getline(list, path, '\t');) traces.emplace_back(path);
  Peer peer(limit);
  std::deque<Replay<Peer>> replays;
  for (const Trace& trace : traces) replays.emplace_back(peer, trace, streams(trace.streams));
  std::vector<double> reply{0};
  for (int pass = 0; pass < passes; ++pass) {
    auto& replay = replays[pass % replays.size()];
    const auto start = Clock::now();
    touch != nullptr ? replay.pass(*touch) : replay.pass();
    reply.push_back(Seconds(Clock::now() - start).count());
    CU(cuCtxSynchronize);
    reply.push_back(Seconds(Clock::now() - start).count());
  }
  reply[0] = peer.peak_held();
  return reply;
}

struct Shift {
  Clock::time_point start, end;
  size_t passes;
};

enum class Phase { warming, timed, over };

// The passes that all threads together finish in a second. The threads warm up at the same time,
// since threads that take turns reuse each other's memory and leave a pool too small.
// One clock spans them all, since a thread that starts late would report a rate with no contention.
template <class Peer>
double time_threads(const Trace& trace, int threads, int stream_count, int milliseconds) {
  Peer peer(0);
  const auto shared = streams(stream_count);
  std::latch started(threads + 1);
  std::atomic phase = Phase::warming;
  const auto work = [&](CUstream stream) {
    Replay replay(peer, trace, {stream});
    try {
      enter_context();
      replay.pass();
    } catch (...) {
      started.count_down();
      throw;
    }
    started.arrive_and_wait();
    while (phase == Phase::warming) replay.pass();
    Shift shift{Clock::now(), {}, 0};
    do {
      replay.pass();
      ++shift.passes;
    } while (phase == Phase::timed);
    shift.end = Clock::now();
    return shift;
  };

  std::vector<std::future<Shift>> shifts;
  for (int thread = 0; thread < threads; ++thread) {
    shifts.push_back(std::async(std::launch::async, work, shared[thread % stream_count]));
  }
  started.arrive_and_wait();
  for (Phase next : {Phase::timed, Phase::over}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
    phase = next;
  }
  Shift all{Clock::time_point::max(), Clock::time_point::min(), 0};
  for (auto& future : shifts) {
    const Shift one = future.get();
    all = {std::min(all.start, one.start), std::max(all.end, one.end), all.passes + one.passes};
  }
  return all.passes / Seconds(all.end - all.start).count();
}

template <class Peer>
std::vector<double> answer(const std::string& request, const Touch& touch) {
  std::istringstream words(request);
  std::string verb, path;
  size_t a, b, c;
  if (words >> verb >> a >> b >> c >> std::ws && std::getline(words, path)) {
    if (verb == "passes") return time_passes<Peer>(path, a, b, c != 0 ? &touch : nullptr);
    if (verb == "threads") return {time_threads<Peer>(Trace(path), a, b, c)};
  }
  throw std::runtime_error("bad request: " + request);
}

// Answers requests until standard input ends, and returns the exit code.
template <class Peer>
int serve(const char* ptx_path) try {
  enter_context();
  const Touch touch(ptx_path);
  std::cout.precision(17);
  std::cout << "ok" << std::endl;
  for (std::string request; std::getline(std::cin, request);) {
    try {
      const auto reply = answer<Peer>(request, touch);
      std::cout << "ok";
      for (double number : reply) std::cout << ' ' << number;
      std::cout << std::endl;
    } catch (const std::bad_alloc&) {
      std::cout << "oom" << std::endl;
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
