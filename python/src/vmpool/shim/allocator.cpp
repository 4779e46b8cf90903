// The shim's entry points, which the Python package calls. The other files are included from here.

#include "allocator.h"

namespace vmpool_torch {

// Whether PyTorch's present allocator may already have handed out memory.
extern "C" C10_EXPORT int vmpool_torch_is_late() { return caching::get()->initialized(); }

// Says whether this thread is inside `torch.cuda.graph.__enter__`.
extern "C" C10_EXPORT void vmpool_torch_set_entering_capture(bool is) {
  Allocator::is_entering_capture = is;
}

// Says where this thread's `empty_cache` comes from, or with zero that it has returned.
extern "C" C10_EXPORT void vmpool_torch_set_place(uint64_t place) {
  Allocator::python_place = place;
}

// Frees what an allocation on `device` would before it failed.
extern "C" C10_EXPORT void vmpool_torch_make_room(int device) {
  warn_on_failure([&] { Allocator::installed->make_room(static_cast<DeviceIndex>(device)); });
}

// Makes PyTorch allocate from `pools`, which are in device order and outlive the process.
extern "C" C10_EXPORT void vmpool_torch_attach(vmpool_pool* const* pools, size_t count) {
  Allocator::installed = new Allocator(pools, count, *caching::get());
  caching::allocator = Allocator::installed;
  c10::SetAllocator(c10::kCUDA, Allocator::installed);  // Where torch.accelerator looks.
}

}  // namespace vmpool_torch
