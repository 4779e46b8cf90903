// Vectors grow, shrink and fail as a C program sees it. The host card's memory is the CPU's.
#include <stdio.h>

#include "vmpool.h"

#define MIB ((size_t)1 << 20)
#define CHECK(condition)                                             \
  if (!(condition)) {                                                \
    fprintf(stderr, "line %d: %s\n", __LINE__, vmpool_last_error()); \
    return 1;                                                        \
  }

int main(void) {
  vmpool_options options = {
      .struct_size = sizeof options, .limit_bytes = 64 * MIB, .host_card_bytes = 1024 * MIB};
  vmpool_stats stats = {.struct_size = sizeof stats};
  vmpool_pool *pool;
  vmpool_vector *bounded, *unbounded;
  void *first, *address;
  size_t size, capacity;
  CHECK(!vmpool_create(&options, &pool));

  CHECK(!vmpool_vector_create(pool, 100 * MIB, NULL, &bounded));
  CHECK(!vmpool_vector_resize(bounded, 4) && !vmpool_vector_get(bounded, &first, NULL, NULL));
  *(int *)first = 7;
  short half = 9;
  CHECK(!vmpool_vector_write(bounded, 2, &half, 2) && !vmpool_vector_read(bounded, 0, &half, 2));
  CHECK(half == 7 && *(int *)first == (9 << 16 | 7));
  CHECK(vmpool_vector_write(bounded, 3, &half, 2) == VMPOOL_INVALID_ARGUMENT);
  CHECK(vmpool_vector_read(bounded, SIZE_MAX, &half, 2) == VMPOOL_INVALID_ARGUMENT);
  CHECK(vmpool_vector_read(bounded, 0, NULL, 2) == VMPOOL_INVALID_ARGUMENT);
  CHECK(!vmpool_vector_write(bounded, 4, NULL, 0));
  *(int *)first = 7;
  CHECK(!vmpool_vector_reserve(bounded, 40 * MIB));
  CHECK(vmpool_vector_resize(bounded, 80 * MIB) == VMPOOL_OUT_OF_MEMORY);
  CHECK(vmpool_vector_resize(bounded, 101 * MIB) == VMPOOL_INVALID_ARGUMENT);
  CHECK(!vmpool_vector_get(bounded, &address, &size, &capacity));
  CHECK(address == first && size == 4 && capacity == 40 * MIB && *(int *)first == 7);
  CHECK(!vmpool_vector_shrink_to_fit(bounded) && !vmpool_get_stats(pool, &stats));
  CHECK(stats.live_blocks == 1 && stats.live_bytes == 2 * MIB && stats.peak_live_bytes == 40 * MIB);
  CHECK(!vmpool_vector_use_on(bounded, NULL));
  CHECK(vmpool_vector_use_on(NULL, NULL) == VMPOOL_INVALID_ARGUMENT);
  CHECK(vmpool_free(first) == VMPOOL_UNKNOWN_POINTER);

  CHECK(!vmpool_vector_create(pool, 0, NULL, &unbounded));
  CHECK(!vmpool_vector_resize(unbounded, 100) && !vmpool_vector_resize(unbounded, 5 * MIB));
  CHECK(vmpool_vector_resize(unbounded, SIZE_MAX) == VMPOOL_INVALID_ARGUMENT);
  CHECK(!vmpool_vector_resize(unbounded, 9) && !vmpool_vector_record_use(unbounded, NULL));
  CHECK(!vmpool_vector_get(unbounded, NULL, &size, &capacity) && size == 9 && capacity >= 5 * MIB);
  vmpool_vector_destroy(unbounded);
  CHECK(!vmpool_get_stats(pool, &stats) && stats.live_blocks == 1 && stats.live_bytes == 2 * MIB);

  CHECK(!vmpool_sleep(pool, true) && vmpool_vector_resize(bounded, 9 * MIB) == VMPOOL_ASLEEP);
  CHECK(!vmpool_wake(pool));

  CHECK(vmpool_vector_create(NULL, 0, NULL, &unbounded) == VMPOOL_INVALID_ARGUMENT && !unbounded);
  CHECK(vmpool_vector_get(NULL, &address, &size, NULL) == VMPOOL_INVALID_ARGUMENT);
  CHECK(address == NULL && size == 0);
  vmpool_vector_destroy(NULL);

  vmpool_destroy(pool);
  CHECK(!vmpool_vector_resize(bounded, 9 * MIB) && *(int *)first == 7);
  vmpool_vector_destroy(bounded);
  return 0;
}
