// The CUDA driver, loaded at run time so that the workers build on a machine without one.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

// Two steps, so that cuda.h first turns a name such as cuMemAlloc into cuMemAlloc_v2.
#define DRIVER(name) DRIVER_SYMBOL(name)
#define DRIVER_SYMBOL(name)                                                    \
  ([] {                                                                        \
    static auto* const function = reinterpret_cast<decltype(&name)>(driver_symbol(#name)); \
    return function;                                                           \
  }())

// Calls a driver function and throws if it fails.
#define CU(name, ...) check(DRIVER(name)(__VA_ARGS__), #name)

inline void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw std::runtime_error("no CUDA driver: libcuda.so.1 did not load");
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) throw std::runtime_error(std::string("the driver lacks ") + name);
  return symbol;
}

inline void check(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error(std::string(call) + " failed with " + std::to_string(result));
  }
}

// Makes the first card's primary context current on this thread.
inline void enter_context() {
  static const CUcontext context = [] {
    CUcontext primary;
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &primary, 0);
    return primary;
  }();
  CU(cuCtxSetCurrent, context);
}

struct CardMemory {
  size_t free, total;
};

inline CardMemory card_memory() {
  CardMemory memory;
  CU(cuMemGetInfo, &memory.free, &memory.total);
  return memory;
}
