// Cases on how much the program holds: the cache, the mempools' figures and the limit.
#include "cases.h"

static chunk_properties on_card = {.kind = 1, .location_kind = 1};

void freed_memory_goes_back_though_the_program_stays_busy(void) {
  size_t in_use = imitation_bytes();
  OK(cuMemFree_v2(plain(GIB)));
  while (imitation_bytes() > in_use + 100 * MIB) {
    OK(cuMemFree_v2(plain(MIB)));
    usleep(1000);
  }
}

void an_idle_program_keeps_only_its_release_threshold(void) {
  size_t in_use = imitation_bytes();
  set_threshold(0, GIB);
  OK(cuMemFreeAsync(ordered(3 * GIB, NULL), NULL));
  OK(cuStreamSynchronize(NULL));
  while (imitation_bytes() > in_use + GIB) usleep(1000);
  OK(system("true"));
  CHECK(imitation_bytes() > in_use + GIB - 128 * MIB);  // It gives back whole chunks.
}

// A thread that is held up for a whole second may have to fill the cache once more.
void a_loop_of_allocations_and_frees_stops_asking_the_driver(void) {
  size_t warm = 0;
  for (int round = 0; round < 2000; round++) {
    if (round == 200) warm = imitation_creations();
    OK(cuMemFree_v2(plain((round % 64 + 1) * MIB)));
    OK(cuMemFreeAsync(ordered(10 * MIB, NULL), NULL));
    OK(cuStreamSynchronize(NULL));
  }
  CHECK(imitation_creations() - warm < 200);
}

void a_mempool_reserves_what_it_has_used_until_a_wait_or_a_trim(void) {
  size_t all = free_bytes();
  handle mempool = set_threshold(0, 64 * MIB);
  OK(cuMemFreeAsync(ordered(128 * MIB, NULL), NULL));
  CHECK(figure(mempool, USED) == 0 && figure(mempool, RESERVED) == 128 * MIB);
  CHECK(free_bytes() == all - 128 * MIB);
  OK(cuCtxSynchronize());
  CHECK(figure(mempool, RESERVED) == 64 * MIB && free_bytes() == all - 64 * MIB);
  OK(cuMemPoolTrimTo(mempool, 32 * MIB));
  CHECK(figure(mempool, RESERVED) == 32 * MIB && figure(mempool, RESERVED_HIGH) == 128 * MIB);
}

// The limit is 64 MiB, here and below.
void the_limit_is_the_size_of_the_card(void) {
  size_t free, total;
  OK(cuDeviceTotalMem_v2(&total, 1));
  CHECK(total == 64 * MIB);
  plain(16 * MIB);
  OK(cuMemGetInfo_v2(&free, &total));
  CHECK(free == 48 * MIB && total == 64 * MIB);
}

void the_limit_binds_memory_that_the_program_maps_itself(void) {
  uint64_t chunk, second;
  address at, none;
  hoard(0, 64 * MIB);
  OK(cuMemCreate(&chunk, 48 * MIB, &on_card, 0));
  CHECK(cuMemCreate(&second, 32 * MIB, &on_card, 0) == OUT_OF_MEMORY);
  OK(cuMemAddressReserve(&at, 48 * MIB, 0, 0, 0));
  OK(cuMemMap(at, 48 * MIB, 0, chunk, 0));
  OK(cuMemRelease(chunk));
  CHECK(free_bytes() == 16 * MIB && cuMemAlloc_v2(&none, 18 * MIB) == OUT_OF_MEMORY);
  OK(cuMemFree_v2(plain(16 * MIB)));
  CHECK(cuMemUnmap(at, 2 * MIB) == INVALID_VALUE && free_bytes() == 16 * MIB);
  OK(cuMemUnmap(at, 48 * MIB));
  plain(64 * MIB);
  OK(cuMemCreate(&chunk, 2 * MIB, &(chunk_properties){.kind = 1, .location_kind = 3}, 0));
}

void the_limit_binds_all_contexts_of_a_device_together(void) {
  address none;
  handle own;
  plain(48 * MIB);
  OK(cuCtxCreate_v2(&own, 0, 0));
  CHECK(cuMemAlloc_v2(&none, 32 * MIB) == OUT_OF_MEMORY);
  enter(1);
  plain(64 * MIB);
}

void the_limit_holds_during_a_capture(void) {
  handle stream = new_stream(), graph;
  address beside, inside;
  plain(16 * MIB);
  OK(cuStreamBeginCapture_v2(stream, RELAXED_CAPTURE));
  CHECK(cuMemAlloc_v2(&beside, 50 * MIB) == OUT_OF_MEMORY);
  OK(cuMemAlloc_v2(&beside, 16 * MIB));
  CHECK(cuMemAllocAsync(&inside, 34 * MIB, stream) == OUT_OF_MEMORY);
  OK(cuMemAllocAsync(&inside, 32 * MIB, stream));
  CHECK(free_bytes() == 0);
  OK(cuStreamEndCapture(stream, &graph));
  CHECK(free_bytes() == 32 * MIB);
  OK(cuMemFree_v2(beside));
  plain(48 * MIB);
}

void what_has_survived_a_reset_goes_back_as_it_is_freed(void) {
  size_t in_use = imitation_bytes();
  address small = ordered(2 * MIB, new_stream()), large = ordered(GIB, NULL);
  OK(cuDevicePrimaryCtxReset_v2(0));
  enter(0);
  handle stream = new_stream(), passed = hold_back(stream);
  OK(cuMemsetD8Async(large, 1, 1, stream));
  OK(cuMemFreeAsync(large, stream));
  OK(cuEventQuery(passed));
  CHECK(imitation_bytes() == in_use + 2 * MIB);
  OK(cuMemFree_v2(small));
  CHECK(imitation_bytes() == in_use);
}
