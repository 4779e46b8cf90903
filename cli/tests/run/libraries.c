// Cases on NCCL and UCX, and with STAND_IN a library that takes the name of either.
#include <dlfcn.h>

#include "cases.h"

#if STAND_IN
address allocate_own_buffer(void) {
  address block;
  OK(cuMemAlloc_v2(&block, MIB));
  return block;
}

void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release) {
  *major = 1, *minor = STAND_IN, *release = 0;
}
#else
void the_driver_serves_all(void);

static address buffer_of(const char *library) {
  return ((address (*)(void))dlsym(dlopen(library, RTLD_NOW), "allocate_own_buffer"))();
}

void the_buffers_of_nccl_and_ucx_stay_the_drivers(void) {
  plain(MIB);
  CHECK(imitation_owns(buffer_of("libnccl.so.2")));
  CHECK(imitation_owns(buffer_of("libuct_cuda.so.0")));
  from_pool(buffer_of("libucp-new.so"));
  plain(MIB);

  address block;
  OK(setenv("NCCL_CUMEM_ENABLE", "0", 1));
  OK(cuMemAlloc_v2(&block, MIB));
  CHECK(imitation_owns(block));
  ordered(MIB, NULL);
  OK(setenv("NCCL_CUMEM_ENABLE", "1", 1));
  plain(MIB);
}

void an_old_ucx_gets_the_drivers_memory_from_then_on(void) {
  address before = plain(MIB);
  CHECK(imitation_owns(buffer_of("libucp-old.so")));
  the_driver_serves_all();
  OK(cuMemFree_v2(before));
}
#endif
