// The few driver functions that the test programs call, with every handle as a plain pointer.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

#define CHECK(condition)                                             \
  do {                                                               \
    if (!(condition)) {                                              \
      fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      exit(1);                                                       \
    }                                                                \
  } while (0)
#define OK(call) CHECK((call) == 0)

typedef uint64_t address;
typedef void *handle;

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_READY = 600 };
enum { ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_RUINED = 901 };
enum { NON_BLOCKING = 1 };
enum { GLOBAL_CAPTURE, THREAD_LOCAL_CAPTURE, RELAXED_CAPTURE };
#define PER_THREAD ((handle)2)

typedef struct {
  unsigned kind, handle_types, location_kind;
  int device;
  uint64_t unused, max_size, more[7];
} mempool_properties;

typedef struct {
  unsigned location_kind;
  int device;
  unsigned flags;
} access_grant;

typedef struct {
  unsigned kind, handle_types, location_kind;
  int device;
  uint64_t unused[2];
} chunk_properties;

typedef struct {
  size_t x, y;
  unsigned kind;
  void *host;
  address device;
  void *array;
  size_t pitch;
} rectangle_side;

typedef struct {
  rectangle_side from, to;
  size_t width, rows;
} rectangle;

typedef struct {
  char bytes[64];
} ipc_handle;

int cuInit(unsigned);
int cuDeviceTotalMem_v2(size_t *, int);
int cuDevicePrimaryCtxRetain(handle *, int);
int cuDevicePrimaryCtxRelease_v2(int);
int cuDevicePrimaryCtxReset_v2(int);
int cuDevicePrimaryCtxGetState(int, unsigned *, int *);
int cuCtxCreate_v2(handle *, unsigned, int);
int cuCtxDestroy_v2(handle);
int cuCtxDetach(handle);
int cuCtxSetCurrent(handle);
int cuCtxSynchronize(void);
int cuCtxEnablePeerAccess(handle, unsigned);

int cuMemAlloc_v2(address *, size_t);
int cuMemAllocPitch_v2(address *, size_t *, size_t, size_t, unsigned);
int cuMemAllocManaged(address *, size_t, unsigned);
int cuMemAllocAsync(address *, size_t, handle);
int cuMemAllocAsync_ptsz(address *, size_t, handle);
int cuMemAllocFromPoolAsync(address *, size_t, handle, handle);
int cuMemFree_v2(address);
int cuMemFreeAsync(address, handle);
int cuMemFreeAsync_ptsz(address, handle);

int cuMemGetInfo_v2(size_t *, size_t *);
int cuMemGetAddressRange_v2(address *, size_t *, address);
int cuPointerGetAttribute(void *, unsigned, address);
int cuPointerGetAttributes(unsigned, unsigned *, void **, address);
int cuPointerSetAttribute(void *, unsigned, address);
int cuIpcGetMemHandle(ipc_handle *, address);
int cuIpcOpenMemHandle_v2(address *, ipc_handle, unsigned);
int cuIpcCloseMemHandle(address);

int cuMemAddressReserve(address *, size_t, size_t, address, uint64_t);
int cuMemCreate(uint64_t *, size_t, chunk_properties *, uint64_t);
int cuMemRelease(uint64_t);
int cuMemMap(address, size_t, size_t, uint64_t, uint64_t);
int cuMemUnmap(address, size_t);
int cuMemRetainAllocationHandle(uint64_t *, address);

int cuDeviceGetDefaultMemPool(handle *, int);
int cuDeviceSetMemPool(int, handle);
int cuMemPoolCreate(handle *, mempool_properties *);
int cuMemPoolDestroy(handle);
int cuMemPoolTrimTo(handle, size_t);
int cuMemPoolGetAttribute(handle, unsigned, void *);
int cuMemPoolSetAttribute(handle, unsigned, void *);
int cuMemPoolSetAccess(handle, access_grant *, size_t);

int cuStreamCreate(handle *, unsigned);
int cuStreamDestroy_v2(handle);
int cuStreamSynchronize(handle);
int cuStreamBeginCapture_v2(handle, unsigned);
int cuStreamBeginRecaptureToGraph(handle, unsigned, handle, void *, void *);
int cuGraphLaunch(handle, handle);
int cuStreamEndCapture(handle, handle *);
int cuThreadExchangeStreamCaptureMode(unsigned *);
int cuEventCreate(handle *, unsigned);
int cuEventRecord(handle, handle);
int cuEventQuery(handle);
int cuMemsetD8Async(address, unsigned char, size_t, handle);
int cuMemcpyDtoHAsync_v2(void *, address, size_t, handle);
int cuMemsetD8_v2(address, unsigned char, size_t);
int cuMemsetD32Async(address, unsigned, size_t, handle);
int cuMemcpyHtoDAsync_v2(address, const void *, size_t, handle);
int cuMemcpyDtoD_v2(address, address, size_t);
int cuMemcpyDtoDAsync_v2(address, address, size_t, handle);
int cuMemcpy2DAsync_v2(rectangle *, handle);
int cuModuleLoadData(handle *, const void *);
int cuModuleGetFunction(handle *, handle, const char *);
int cuLaunchKernel(handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   handle, void **, void **);

// Only the imitation driver has these: see its inspect.rs.
bool imitation_owns(address);
size_t imitation_bytes(void);
size_t imitation_creations(void);
size_t imitation_streams(void);
size_t imitation_bad_handles(void);
void imitation_during_next_wait(void (*)(void));
