// The names and small helpers that all parts of the shim use.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <cmath>
#include <cstdio>

#include "vmpool.h"

namespace vmpool_torch {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::cuda::CUDAStream;
using Address = char*;
using Context = std::shared_ptr<c10::GatheredContext>;  // A stack trace, if those are recorded.
using PoolId = std::pair<unsigned long long, unsigned long long>;

constexpr PoolId kNoPool{0, 0};
constexpr size_t kMiB = size_t{1} << 20;

// As in PyTorch's own allocator: every block's alignment, and the largest that counts as small.
constexpr size_t kUnit = 512;
constexpr size_t kMaxSmall = kMiB;

constexpr size_t round_up(size_t size, size_t unit = kUnit) {
  return (size + unit - 1) / unit * unit;
}

// Such as "1.50 GiB".
inline std::string in_units(size_t bytes) {
  int unit = bytes >= 1024 * kMiB ? 3 : bytes >= kMiB ? 2 : 1;
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %ciB", bytes / std::pow(1024.0, unit), " KMG"[unit]);
  return text;
}

inline void check(vmpool_status status) {
  TORCH_CHECK(status == VMPOOL_OK, "vmpool: ", vmpool_last_error());
}

// Runs one of the C library's allocating calls. Null means that memory has run out.
template <typename Call>
Address try_allocate(Call call) {
  void* block = nullptr;
  if (vmpool_status status = call(&block); status != VMPOOL_OUT_OF_MEMORY) check(status);
  return static_cast<Address>(block);
}

// For steps that PyTorch calls from destructors.
template <typename Step>
void warn_on_failure(Step step) {
  try {
    step();
  } catch (const c10::Error& error) {
    TORCH_WARN(error.what_without_backtrace());
  }
}

// Whether the stream is the program's, which may destroy it. PyTorch never destroys its own.
inline bool is_external(CUDAStream stream) {
  return stream.id() != 0 && stream.id() == reinterpret_cast<c10::StreamId>(stream.stream());
}

// Memory that was taken in one piece, from vmpool or from an allocator of the user's.
struct Segment {
  Address address;
  size_t size;
  cudaStream_t stream;
  DeviceIndex device;
  PoolId pool = kNoPool;
  bool is_users = false;
};

// What a tensor holds.
struct Block {
  Address address;
  size_t requested;
  cudaStream_t stream;
  DeviceIndex device;
  PoolId pool = kNoPool;
  Context context;
  // The streams that the shim must wait for after the free. vmpool knows of any others.
  std::vector<CUDAStream> recorded_streams;
  bool is_freed = false;
  // In a private pool, the stream that its memory was taken on. It may be a stand-in for `stream`.
  cudaStream_t allocated_on = nullptr;
  // There also the tag that it was taken under, as `vmpool_get_tag` gives it.
  const char* tag = nullptr;

  size_t size() const { return round_up(requested); }

  // Outside private pools, each block is a segment by itself.
  Segment as_segment() const { return {address, size(), stream, device, pool}; }
};

}  // namespace vmpool_torch
