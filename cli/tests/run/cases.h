// What the cases of the program `linked` have in common. Each is a function that is not static, so
// that `main` can find it by its name.
#pragma once

#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "driver.h"

enum { THRESHOLD = 4, RESERVED, RESERVED_HIGH, USED, USED_HIGH };

// The primary one of device 0, which is current as a case starts.
extern handle context;

static inline handle enter(int device) {
  handle primary;
  OK(cuDevicePrimaryCtxRetain(&primary, device));
  OK(cuCtxSetCurrent(primary));
  return primary;
}

static inline handle new_stream(void) {
  handle stream;
  OK(cuStreamCreate(&stream, NON_BLOCKING));
  return stream;
}

static inline address from_pool(address block) {
  CHECK(block != 0 && block % 512 == 0 && !imitation_owns(block));
  return block;
}

static inline address plain(size_t size) {
  address block;
  OK(cuMemAlloc_v2(&block, size));
  return from_pool(block);
}

static inline address ordered(size_t size, handle stream) {
  address block;
  OK(cuMemAllocAsync(&block, size, stream));
  return from_pool(block);
}

static inline int first_byte(address block, handle stream) {
  unsigned char byte;
  OK(cuMemcpyDtoHAsync_v2(&byte, block, 1, stream));
  return byte;
}

static inline void check_usable(address block, handle stream) {
  OK(cuMemsetD8Async(block, 7, 1, stream));
  CHECK(first_byte(block, stream) == 7);
}

// Holds a stream back until the host waits for it. The event tells whether that has happened.
static inline handle hold_back(handle stream) {
  handle module, spin, event;
  OK(cuModuleLoadData(&module, ""));
  OK(cuModuleGetFunction(&spin, module, "spin"));
  OK(cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL));
  OK(cuEventCreate(&event, 0));
  OK(cuEventRecord(event, stream));
  return event;
}

static inline size_t free_bytes(void) {
  size_t free, total;
  OK(cuMemGetInfo_v2(&free, &total));
  return free;
}

static inline uint64_t attribute(address at, unsigned which) {
  uint64_t value = 0;
  OK(cuPointerGetAttribute(&value, which, at));
  return value;
}

static inline uint64_t figure(handle mempool, unsigned which) {
  uint64_t value;
  OK(cuMemPoolGetAttribute(mempool, which, &value));
  return value;
}

// Returns the device's default mempool.
static inline handle set_threshold(int device, uint64_t bytes) {
  handle mempool;
  OK(cuDeviceGetDefaultMemPool(&mempool, device));
  OK(cuMemPoolSetAttribute(mempool, THRESHOLD, &bytes));
  return mempool;
}

// Leaves memory in the pool's cache, where the threshold keeps it for good.
static inline void hoard(int device, size_t size) {
  set_threshold(device, UINT64_MAX);
  OK(cuMemFreeAsync(ordered(size, NULL), NULL));
}

// Has the driver take the rest of the card, which is quicker than filling it with chunks.
static inline void leave_only(size_t size) {
  address ballast;
  OK(cuMemAllocManaged(&ballast, free_bytes() - size, 1));
}

static inline void on_another_thread(void *(*step)(void *), void *argument) {
  pthread_t thread;
  OK(pthread_create(&thread, NULL, step, argument));
  OK(pthread_join(thread, NULL));
}
