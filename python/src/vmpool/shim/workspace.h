// Tells cuBLAS's workspaces from tensors.
//
// PyTorch makes one at a stream's first matrix product, and keeps it for all later ones. So it must
// not take the tag, or the overflow, of that moment. It asks for one as it does for a tensor, and
// only the caller shows the difference.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "vmpool.h"

namespace vmpool_torch {

class Workspaces {
 public:
  // Whether the call that returns to `caller`, which is on this thread's stack, is for one.
  static bool is_asked_by(void* caller) {
    // Never destroyed, since tensors are made until the process ends.
    static auto& known = *new std::unordered_map<void*, bool>;
    static std::mutex mutex;
    std::unique_lock lock(mutex);
    if (auto entry = known.find(caller); entry != known.end()) return entry->second;
    lock.unlock();  // The look-up takes the loader's lock.
    bool is_workspace = look_up(caller);
    lock.lock();
    return known[caller] = is_workspace;
  }

 private:
  // In some releases the function that asks is a hidden one, so its own caller counts too.
  static bool look_up(void* caller) {
    void* frames[8];
    void** end = frames + backtrace(frames, std::size(frames));
    void** first = std::find(frames, end, caller);
    return std::any_of(first, first + std::min<ptrdiff_t>(2, end - first), [](void* frame) {
      Dl_info found{};
      return dladdr(frame, &found) != 0 && found.dli_sname != nullptr &&
             std::strstr(found.dli_sname, "CUDABlas") != nullptr && are_kept(found.dli_fname);
    });
  }

  // Newer releases can take a workspace for each product instead.
  static bool are_kept(const char* library) {
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    void* ask = dlsym(handle, "_ZN2at4cuda33isCUDABlasWorkspaceCachingEnabledEv");
    return ask == nullptr || reinterpret_cast<bool (*)()>(ask)();
  }
};

// While it lives, this thread allocates with no tag.
class NoTag {
 public:
  NoTag() { vmpool_set_tag(nullptr); }
  ~NoTag() { vmpool_set_tag(before_); }

 private:
  const char* before_ = vmpool_get_tag();
};

}  // namespace vmpool_torch
