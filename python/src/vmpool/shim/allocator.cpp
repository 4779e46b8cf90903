// The shim's entry points, which the Python package calls. The other files are included from here.

#include "allocator.h"

#include "exit.h"

namespace vmpool_torch {

// Whether PyTorch's present allocator may already have handed out memory.
extern "C" C10_EXPORT int vmpool_torch_is_late() { return caching::get()->initialized(); }

// Says whether this thread is inside `torch.cuda.graph.__enter__`.
extern "C" C10_EXPORT void vmpool_torch_set_entering_capture(bool is) {
  Allocator::is_entering_capture = is;
}

// Says whether this thread's snapshot is for Python, and so not for NCCL.
extern "C" C10_EXPORT void vmpool_torch_set_python_snapshot(bool is) {
  Allocator::is_python_snapshot = is;
}

// Says where this thread's `empty_cache` comes from, or with zero that it has returned.
extern "C" C10_EXPORT void vmpool_torch_set_place(uint64_t place) {
  Allocator::python_place = place;
}

// Call before any workspace of cuBLAS could get a tag, or overflow.
extern "C" C10_EXPORT void vmpool_torch_watch_workspaces() { Allocator::watches_workspaces = true; }

// Frees what an allocation on `device` would before it failed.
extern "C" C10_EXPORT void vmpool_torch_make_room(int device) {
  warn_on_failure([&] { Allocator::installed->make_room(static_cast<DeviceIndex>(device)); });
}

// Makes PyTorch allocate from `pools`. There is one for each device that there could be, in order,
// and they outlive the process.
extern "C" C10_EXPORT void vmpool_torch_attach(vmpool_pool* const* pools, size_t count) {
  static caching::CUDAAllocator& native = *caching::get();
  Allocator::installed = new Allocator(pools, count, native);
  Allocator::make_current(*Allocator::installed);
}

// Runs as Python begins to exit.
extern "C" C10_EXPORT void vmpool_torch_begin_exit() { park_ended_threads(); }

}  // namespace vmpool_torch
