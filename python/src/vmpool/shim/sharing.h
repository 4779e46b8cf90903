// CUDA tensors between processes. PyTorch carries a handle: a version, a kind, and its bytes.
#pragma once

#include <c10/cuda/CUDAFunctions.h>

#include <cstring>

#include "common.h"

namespace vmpool_torch::sharing {

constexpr char kVersion = 1, kOurs = 'v', kCudaMalloc = 'c';

template <typename Bytes>
std::string handle_of(char kind, const Bytes& bytes) {
  return std::string{kVersion, kind}.append(reinterpret_cast<const char*>(&bytes), sizeof bytes);
}

// The handle of `segment`, which must hold all of `block`.
inline caching::ShareableHandle send(const Block& block, const Segment& segment) {
  ptrdiff_t offset = block.address - segment.address;
  TORCH_CHECK(offset + block.size() <= segment.size,
              "vmpool: cannot share this tensor of a compiled graph: send a clone of it");
  if (segment.is_users) {
    cudaIpcMemHandle_t handle{};
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, segment.address));
    return {offset, handle_of(kCudaMalloc, handle)};
  }
  vmpool_ticket ticket;
  // PyTorch's own allocator shares whole segments too.
  check(vmpool_export_with_neighbours(segment.address, &ticket));
  return {offset, handle_of(kOurs, ticket)};
}

// Any other handle is one that PyTorch's own allocator can open.
inline bool is_ours(const std::string& handle) {
  return handle.size() == 2 + sizeof(vmpool_ticket) && handle[1] == kOurs;
}

inline std::shared_ptr<void> receive(vmpool_pool* pool, const std::string& handle) {
  vmpool_ticket ticket;
  std::memcpy(&ticket, &handle[2], sizeof ticket);
  vmpool_import_handle* imported = nullptr;
  void* address = nullptr;
  check(vmpool_import(pool, &ticket, &imported, &address, nullptr));
  return {address, [imported](void*) { vmpool_import_close(imported); }};
}

}  // namespace vmpool_torch::sharing
