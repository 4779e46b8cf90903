// A program that links the driver. Its argument names one of the cases, which run under the pool.
// More are in the files that are linked with this one.
#include <dlfcn.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "cases.h"

handle context;

void every_kind_comes_from_the_pool(void) {
  address blocks[5] = {plain(1), plain(3 * MIB), ordered(100, NULL)};
  size_t pitch;
  OK(cuMemAllocPitch_v2(&blocks[3], &pitch, 1000, 30, 4));
  CHECK(pitch == 1024);
  check_usable(blocks[3] + 30 * pitch - 1, NULL);
  OK(cuMemAllocAsync_ptsz(&blocks[4], MIB, NULL));
  for (int n = 0; n < 5; n++) {
    check_usable(from_pool(blocks[n]), NULL);
    OK(n % 2 ? cuMemFreeAsync(blocks[n], NULL) : cuMemFree_v2(blocks[n]));
  }
}

void other_memory_and_errors_are_the_drivers(void) {
  address managed, block = plain(MIB), none = 1;
  size_t pitch;
  OK(cuMemAllocManaged(&managed, MIB, 1));
  CHECK(imitation_owns(managed));
  OK(cuMemFree_v2(managed));
  CHECK(!imitation_owns(managed));

  CHECK(cuMemAlloc_v2(&none, 0) == INVALID_VALUE);
  CHECK(cuMemAlloc_v2(NULL, 1) == INVALID_VALUE);
  CHECK(cuMemAlloc_v2(&none, 81 * GIB) == OUT_OF_MEMORY);
  CHECK(cuMemAlloc_v2(&none, SIZE_MAX) == OUT_OF_MEMORY);
  CHECK(cuMemAllocPitch_v2(&none, &pitch, 8, 8, 3) == INVALID_VALUE);
  CHECK(cuMemAllocPitch_v2(&none, &pitch, 512, SIZE_MAX, 4) == OUT_OF_MEMORY);
  OK(cuMemAllocAsync(&none, 0, NULL));
  CHECK(none == 0);
  CHECK(cuMemFree_v2(block + 512) == INVALID_VALUE);
  OK(cuMemFree_v2(block));
  CHECK(cuMemFree_v2(block) == INVALID_VALUE);
  OK(cuCtxSetCurrent(NULL));
  CHECK(cuMemAlloc_v2(&none, 1) == INVALID_CONTEXT);
}

void a_sticky_error_shows_in_later_calls(void) {
  address block = plain(MIB), none;
  OK(cuMemsetD8Async(4096, 0, 1, NULL));
  CHECK(cuMemFree_v2(block) == ILLEGAL_ADDRESS);
  CHECK(cuMemAlloc_v2(&none, 1) == ILLEGAL_ADDRESS);
  OK(cuDevicePrimaryCtxReset_v2(0));
}

void only_a_plain_free_of_a_plain_block_waits(void) {
  handle stream = new_stream(), other = new_stream();
  address waits = plain(MIB), blocks[] = {plain(MIB), ordered(MIB, other), ordered(MIB, stream)};
  handle passed = hold_back(stream);
  OK(cuMemFreeAsync(blocks[0], stream));
  OK(cuMemFree_v2(blocks[1]));
  OK(cuMemFreeAsync(blocks[2], stream));
  CHECK(cuEventQuery(passed) == NOT_READY);
  OK(cuMemFree_v2(waits));
  OK(cuEventQuery(passed));
}

// The limit is 64 MiB, so each block takes the memory of the one before, whose fill is held back.
void no_late_write_reaches_the_next_owner(void) {
  handle late = new_stream(), next = new_stream(), third = new_stream();
  for (int kinds = 0; kinds < 8; kinds++) {
    address old, new;
    switch (kinds / 2) {
      case 0: old = plain(64 * MIB); break;
      case 1: old = ordered(64 * MIB, late); break;
      case 2: old = ordered(64 * MIB, third); break;
      case 3: old = ordered(64 * MIB, next); break;
    }
    hold_back(late);
    OK(cuMemsetD8Async(old, 1, 1, late));
    OK(cuMemFreeAsync(old, late));
    new = kinds % 2 ? plain(64 * MIB) : ordered(64 * MIB, next);
    check_usable(new, next);
    OK(cuCtxSynchronize());
    CHECK(first_byte(new, next) == 7);
    OK(cuMemFree_v2(new));
  }
}

static void *free_late_on_own_stream(void *block) {
  OK(cuCtxSetCurrent(context));
  hold_back(PER_THREAD);
  OK(cuMemsetD8Async((address)block, 1, 1, PER_THREAD));
  OK(cuMemFreeAsync_ptsz((address)block, NULL));
  return NULL;
}

// The limit is 64 MiB here too.
void each_thread_has_its_own_null_stream(void) {
  address old, new;
  OK(cuMemAllocAsync_ptsz(&old, 64 * MIB, NULL));
  on_another_thread(free_late_on_own_stream, (void *)old);
  OK(cuMemAllocAsync_ptsz(&new, 64 * MIB, NULL));
  check_usable(new, PER_THREAD);
  OK(cuCtxSynchronize());
  CHECK(first_byte(new, PER_THREAD) == 7);
}

void a_block_may_outlive_its_stream(void) {
  handle lasting = new_stream();
  OK(cuMemFreeAsync(ordered(1, lasting), lasting));
  size_t streams = imitation_streams();
  for (int round = 0; round < 100; round++) {
    handle brief = new_stream();
    address early = ordered(MIB, brief), late = ordered(100, brief);
    OK(cuMemFreeAsync(early, brief));
    if (round % 2) OK(cuMemFreeAsync(late, brief));
    OK(cuStreamDestroy_v2(brief));
    if (round % 2) continue;
    check_usable(late, lasting);
    OK(cuMemFreeAsync(late, lasting));
  }
  CHECK(imitation_streams() == streams);
  OK(cuMemFree_v2(plain(GIB)));
}

void queries_describe_the_block(void) {
  enum { CONTEXT = 1, TYPE = 2, ID = 7, START = 11, SIZE = 12, HANDLE_TYPES = 14, MEMPOOL = 17 };
  address small = plain(1000), large = plain(5 * MIB + 1), start;
  size_t size;
  OK(cuMemGetAddressRange_v2(&start, &size, large + 5 * MIB));
  CHECK(start == large && size == 5 * MIB + 1);
  OK(cuMemGetAddressRange_v2(NULL, &size, small + 999));
  CHECK(size == 1000);
  CHECK(attribute(large + 3 * MIB, START) == large && attribute(small, SIZE) == 1000);
  CHECK(attribute(small, CONTEXT) == (uint64_t)context && attribute(small, TYPE) == 2);
  CHECK(attribute(small, HANDLE_TYPES) == 0 && attribute(small, MEMPOOL) == 0);
  CHECK(cuPointerGetAttribute(NULL, SIZE, small) == INVALID_VALUE);

  unsigned which[] = {SIZE, TYPE, START}, type;
  OK(cuPointerGetAttributes(3, which, (void *[]){&size, &type, &start}, large + 4 * MIB));
  CHECK(size == 5 * MIB + 1 && type == 2 && start == large);

  uint64_t id = attribute(large, ID), chunk;
  CHECK(id == attribute(large + 4 * MIB, ID) && id != attribute(small, ID));
  CHECK(cuMemRetainAllocationHandle(&chunk, large) == INVALID_VALUE);
  OK(cuMemFree_v2(large));
  CHECK(attribute(plain(5 * MIB + 1), ID) != id);

  handle mempool;
  OK(cuDeviceGetDefaultMemPool(&mempool, 0));
  CHECK(attribute(ordered(1, NULL), MEMPOOL) == (uint64_t)mempool);
}

void the_cache_is_free_and_the_driver_can_have_it(void) {
  size_t all = free_bytes(), in_use = imitation_bytes();
  address block = plain(50 * GIB), managed;
  CHECK(free_bytes() == all - 50 * GIB);
  OK(cuMemFree_v2(block));
  CHECK(free_bytes() == all);
  hoard(0, 50 * GIB);
  CHECK(imitation_bytes() == in_use + 50 * GIB);
  OK(cuMemAllocManaged(&managed, 50 * GIB, 1));
  CHECK(cuMemAllocManaged(&managed, 50 * GIB, 1) == OUT_OF_MEMORY);
}

// The limit is 64 MiB.
void scattered_memory_fits_up_to_the_limit(void) {
  address blocks[16], none;
  CHECK(free_bytes() == 64 * MIB);
  for (int n = 0; n < 16; n++) blocks[n] = plain(4 * MIB);
  for (int n = 0; n < 16; n += 2) OK(cuMemFree_v2(blocks[n]));
  CHECK(free_bytes() == 32 * MIB);
  check_usable(ordered(32 * MIB, NULL) + 32 * MIB - 1, NULL);
  CHECK(cuMemAlloc_v2(&none, 1) == OUT_OF_MEMORY);
  CHECK(cuMemAllocAsync(&none, MIB, NULL) == OUT_OF_MEMORY);
}

// The limit is 64 MiB, and 32 MiB may overflow.
void the_host_makes_up_for_the_limit(void) {
  for (int round = 0; round < 2; round++) {
    address none, block = plain(96 * MIB);
    check_usable(block, NULL);
    check_usable(block + 96 * MIB - 1, NULL);
    CHECK(cuMemAlloc_v2(&none, 1) == OUT_OF_MEMORY);
    OK(cuMemFree_v2(block));
  }
}

void only_ordinary_mempools_are_served(void) {
  mempool_properties ordinary = {.kind = 1, .location_kind = 1};
  mempool_properties special[] = {ordinary, ordinary, ordinary};
  special[0].handle_types = 1, special[1].max_size = GIB, special[2].location_kind = 3;
  handle mempool;
  address block;
  for (int n = 0; n < 3; n++) {
    OK(cuMemPoolCreate(&mempool, &special[n]));
    OK(cuMemAllocFromPoolAsync(&block, MIB, mempool, NULL));
    CHECK(imitation_owns(block));
    OK(cuDeviceSetMemPool(0, mempool));
    OK(cuMemAllocAsync(&block, MIB, NULL));
    CHECK(imitation_owns(block));
    OK(cuMemFreeAsync(block, NULL));
    CHECK(!imitation_owns(block));
    OK(cuMemPoolDestroy(mempool));
  }

  size_t in_use = imitation_bytes();
  OK(cuMemPoolCreate(&mempool, &ordinary));
  OK(cuMemPoolSetAttribute(mempool, THRESHOLD, &(uint64_t){UINT64_MAX}));
  OK(cuMemAllocFromPoolAsync(&block, 8 * MIB, mempool, NULL));
  OK(cuDeviceSetMemPool(0, mempool));
  OK(cuMemFreeAsync(ordered(4 * MIB, NULL), NULL));
  CHECK(figure(mempool, USED) == 8 * MIB && figure(mempool, RESERVED) == 32 * MIB);
  CHECK(figure(mempool, USED_HIGH) == 12 * MIB);
  OK(cuMemPoolSetAttribute(mempool, USED_HIGH, &(uint64_t){0}));
  CHECK(figure(mempool, USED_HIGH) == 8 * MIB && figure(mempool, RESERVED_HIGH) == 32 * MIB);
  OK(cuMemPoolTrimTo(mempool, GIB));
  CHECK(imitation_bytes() == in_use + 12 * MIB);
  OK(cuMemPoolTrimTo(mempool, 0));
  CHECK(imitation_bytes() == in_use + 8 * MIB);
  OK(cuMemPoolDestroy(mempool));
  check_usable(from_pool(block), NULL);
  OK(cuMemFreeAsync(block, NULL));
}

void a_capture_gets_the_drivers_memory_and_rules(void) {
  handle stream = new_stream(), busy = new_stream(), graph;
  address older = ordered(MIB, stream), first = plain(MIB), second = plain(MIB), block;
  handle passed = hold_back(busy);

  OK(cuStreamBeginCapture_v2(stream, RELAXED_CAPTURE));
  OK(cuMemAllocAsync(&block, MIB, stream));
  CHECK(imitation_owns(block));
  OK(cuMemFreeAsync(block, stream));
  CHECK(cuMemFreeAsync(older, stream) == INVALID_VALUE);
  OK(cuMemFree_v2(first));
  OK(cuEventQuery(passed));
  CHECK(cuStreamEndCapture(busy, &graph) != 0);
  OK(cuMemAlloc_v2(&block, MIB));
  CHECK(imitation_owns(block));
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuMemFreeAsync(older, stream));

  OK(cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE));
  CHECK(cuMemAlloc_v2(&block, MIB) == CAPTURE_UNSUPPORTED);
  CHECK(cuMemFree_v2(second) == CAPTURE_UNSUPPORTED);
  CHECK(cuStreamEndCapture(stream, &graph) == CAPTURE_RUINED);
  OK(cuMemFree_v2(second));

  OK(cuStreamBeginCapture_v2(busy, GLOBAL_CAPTURE));
  OK(cuStreamDestroy_v2(busy));
  older = ordered(MIB, stream);
  OK(cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE));
  OK(cuStreamDestroy_v2(stream));
  plain(MIB);
  OK(cuMemFree_v2(older));
}

void a_mempools_trim_does_not_wait(void) {
  handle mempool, idle = new_stream(), busy = new_stream();
  OK(cuDeviceGetDefaultMemPool(&mempool, 0));
  size_t in_use = imitation_bytes();
  address done = ordered(64 * MIB, idle), pending = ordered(32 * MIB, busy);
  handle passed = hold_back(busy);
  OK(cuMemFreeAsync(done, idle));
  OK(cuMemFreeAsync(pending, busy));
  OK(cuMemPoolTrimTo(mempool, 0));
  CHECK(cuEventQuery(passed) == NOT_READY && imitation_bytes() == in_use + 32 * MIB);
}

void a_shortage_waits_for_no_other_device(void) {
  handle busy = new_stream();
  address block = ordered(32 * MIB, busy);
  handle passed = hold_back(busy);
  OK(cuMemFreeAsync(block, busy));
  enter(1);
  CHECK(cuMemAlloc_v2(&block, 81 * GIB) == OUT_OF_MEMORY);
  CHECK(cuEventQuery(passed) == NOT_READY);
}

void a_free_on_another_devices_stream_spares_a_capture(void) {
  handle capturing = new_stream(), graph;
  address block = ordered(MIB, NULL);
  enter(1);
  handle theirs = new_stream();
  OK(cuCtxSetCurrent(context));
  OK(cuStreamBeginCapture_v2(capturing, GLOBAL_CAPTURE));
  OK(cuMemFreeAsync(block, theirs));
  OK(cuStreamEndCapture(capturing, &graph));
}

void a_free_beside_a_capture_waits_for_a_peer_whose_card_is_full(void) {
  handle capturing = new_stream(), graph;
  address block = plain(MIB);
  enter(1);
  OK(cuCtxEnablePeerAccess(context, 0));
  handle busy = new_stream();
  hoard(1, free_bytes());
  handle passed = hold_back(busy);
  OK(cuCtxSetCurrent(context));
  OK(cuStreamBeginCapture_v2(capturing, RELAXED_CAPTURE));
  OK(cuMemFree_v2(block));
  OK(cuEventQuery(passed));
  OK(cuStreamEndCapture(capturing, &graph));
}

void a_capture_is_forgotten_with_its_context(void) {
  enter(1);
  OK(cuStreamBeginCapture_v2(new_stream(), RELAXED_CAPTURE));
  OK(cuDevicePrimaryCtxRelease_v2(1));
  OK(cuCtxSetCurrent(context));
  plain(MIB);
}

static void *use_another_device(void *is_done) {
  handle mempool, graph;
  enter(1);
  handle stream = new_stream();
  OK(cuMemFree_v2(plain(MIB)));
  OK(cuStreamBeginCapture_v2(stream, THREAD_LOCAL_CAPTURE));
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuMemPoolCreate(&mempool, &(mempool_properties){.kind = 1, .location_kind = 1, .device = 1}));
  OK(cuMemPoolDestroy(mempool));
  OK(cuCtxEnablePeerAccess(context, 0));
  OK(cuDevicePrimaryCtxReset_v2(1));
  *(bool *)is_done = true;
  return NULL;
}

static bool is_collective_done;

static void wait_for_another_thread(void) {
  on_another_thread(use_another_device, &is_collective_done);
}

// As in a collective, the work that the free waits for ends only when another thread has gone on.
void a_wait_holds_up_no_other_context(void) {
  address block = plain(MIB);
  imitation_during_next_wait(wait_for_another_thread);
  OK(cuMemFree_v2(block));
  CHECK(is_collective_done);
}

static sem_t round_has_ended;
static atomic_bool are_captures_over;

static void *churn(void *tag) {
  unsigned mode = THREAD_LOCAL_CAPTURE;
  OK(cuCtxSetCurrent(context));
  OK(cuThreadExchangeStreamCaptureMode(&mode));
  for (size_t n = 0; n < 200 || !are_captures_over; n++) {
    handle stream = new_stream();
    address block;
    size_t round = n % 200 + 1;
    size_t size = round % 3 ? 100 * round : 20000 * round;
    OK(round % 2 ? cuMemAlloc_v2(&block, size) : cuMemAllocAsync(&block, size, stream));
    OK(cuMemsetD8Async(block, (size_t)tag, 1, stream));
    CHECK(first_byte(block, stream) == (int)(size_t)tag);
    OK(round % 5 ? cuMemFreeAsync(block, stream) : cuMemFree_v2(block));
    OK(cuStreamDestroy_v2(stream));
    sem_post(&round_has_ended);
  }
  return NULL;
}

static void wait_for_a_round_of_churn(void) {
  while (sem_trywait(&round_has_ended) == 0) continue;
  OK(sem_wait(&round_has_ended));
}

void threads_ruin_no_capture(void) {
  pthread_t threads[4];
  handle stream = new_stream(), graph;
  OK(sem_init(&round_has_ended, 0, 0));
  for (size_t n = 0; n < 4; n++) OK(pthread_create(&threads[n], NULL, churn, (void *)(n + 1)));
  for (int round = 0; round < 200; round++) {
    OK(cuStreamBeginCapture_v2(stream, THREAD_LOCAL_CAPTURE));
    wait_for_a_round_of_churn();
    OK(cuStreamEndCapture(stream, &graph));
    wait_for_a_round_of_churn();
  }
  are_captures_over = true;
  for (size_t n = 0; n < 4; n++) OK(pthread_join(threads[n], NULL));
}

void a_reset_frees_plain_blocks_and_a_new_pool_follows(void) {
  size_t in_use = imitation_bytes();
  for (int round = 0; round < 3; round++) {
    handle stream = new_stream();
    address block = plain(GIB);
    OK(cuMemFreeAsync(ordered(100, stream), new_stream()));
    hold_back(stream);
    OK(cuMemsetD8Async(block, 1, 1, stream));
    OK(cuDevicePrimaryCtxReset_v2(0));
    CHECK(imitation_bytes() == in_use);
    CHECK(cuMemAlloc_v2(&block, 1) == INVALID_CONTEXT);
    enter(0);
    CHECK(cuMemFree_v2(block) == INVALID_VALUE);
  }
}

void a_stream_ordered_block_survives_a_reset(void) {
  size_t in_use = imitation_bytes();
  address block = ordered(4 * MIB, new_stream());
  check_usable(block, NULL);
  plain(GIB);
  OK(cuDevicePrimaryCtxReset_v2(0));
  CHECK(imitation_bytes() == in_use + 4 * MIB);
  enter(0);
  OK(cuMemFree_v2(plain(GIB)));
  CHECK(first_byte(block, NULL) == 7);
  OK(cuMemFreeAsync(block, NULL));
  CHECK(cuMemFreeAsync(block, NULL) == INVALID_VALUE);
}

void a_reset_after_a_fault_leaves_only_stream_ordered_blocks(void) {
  size_t in_use = imitation_bytes();
  ordered(4 * MIB, NULL);
  plain(GIB);
  OK(cuMemsetD8Async(512, 1, 1, NULL));
  CHECK(cuCtxSynchronize() == ILLEGAL_ADDRESS);
  cuDevicePrimaryCtxReset_v2(0);  // The imitation's fault outlasts it.
  CHECK(imitation_bytes() == in_use + 4 * MIB);
}

static bool is_primary_active(void) {
  unsigned flags;
  int is_active;
  OK(cuDevicePrimaryCtxGetState(0, &flags, &is_active));
  return is_active;
}

void a_pool_ends_with_its_context(void) {
  size_t in_use = imitation_bytes();
  enter(0);
  hoard(0, GIB);
  OK(cuDevicePrimaryCtxRelease_v2(0));
  CHECK(imitation_bytes() == in_use + GIB);
  OK(cuDevicePrimaryCtxRelease_v2(0));
  CHECK(imitation_bytes() == in_use && !is_primary_active());

  handle own;
  OK(cuCtxCreate_v2(&own, 0, 0));
  check_usable(plain(GIB), new_stream());
  CHECK(!is_primary_active());
  OK(cuCtxDestroy_v2(own));
  CHECK(imitation_bytes() == in_use);
}

void a_pool_ends_with_a_detached_context(void) {
  size_t in_use = imitation_bytes();
  handle own;
  OK(cuCtxCreate_v2(&own, 0, 0));
  plain(GIB);
  OK(cuCtxDetach(own));
  CHECK(imitation_bytes() == in_use);
}

// The limit is no smaller than the card.
void one_context_can_have_the_cache_of_another(void) {
  size_t most = free_bytes() / 4 * 3;
  OK(cuMemFree_v2(plain(most)));
  handle own;
  OK(cuCtxCreate_v2(&own, 0, 0));
  plain(most);
}

void peers_reach_blocks_of_before_and_after(void) {
  address before = plain(MIB);
  handle peer = enter(1);
  address theirs = plain(GIB);
  CHECK(imitation_bytes() < GIB);
  OK(cuCtxEnablePeerAccess(context, 0));
  OK(cuCtxSetCurrent(context));
  address after = plain(100 * MIB);

  OK(cuCtxSetCurrent(peer));
  handle stream = new_stream();
  check_usable(before, stream);
  check_usable(after, stream);
  handle passed = hold_back(stream);
  OK(cuMemFree_v2(before));
  OK(cuEventQuery(passed));
  passed = hold_back(stream);
  OK(cuMemFreeAsync(after, stream));
  OK(cuEventQuery(passed));

  // Nothing has opened the other direction.
  unsigned char byte;
  OK(cuCtxSetCurrent(context));
  CHECK(cuMemcpyDtoHAsync_v2(&byte, theirs, 1, NULL) == ILLEGAL_ADDRESS);
}

void a_mempool_is_opened_to_a_peer_before_its_first_block(void) {
  handle mempool;
  OK(cuDeviceGetDefaultMemPool(&mempool, 0));
  OK(cuMemPoolSetAccess(mempool, &(access_grant){1, 1, 3}, 1));
  address block = ordered(MIB, NULL);
  enter(1);
  check_usable(block, NULL);
}

void a_peer_reaches_a_mempools_blocks_after_a_reset(void) {
  OK(cuMemPoolSetAccess(set_threshold(0, 0), &(access_grant){1, 1, 3}, 1));
  address survivor = ordered(MIB, NULL);
  OK(cuDevicePrimaryCtxReset_v2(0));
  enter(0);
  address block = ordered(MIB, NULL);
  enter(1);
  check_usable(block, NULL);
  check_usable(survivor, NULL);
}

// Three blocks of 6 MiB at most, and a forked child that exits in the usual way.
void allocate_a_little(void) {
  address blocks[] = {plain(4 * MIB), ordered(2 * MIB, NULL)};
  OK(cuMemFree_v2(blocks[0]));
  plain(1000);
  int status;
  if (fork() == 0) exit(0);
  CHECK(wait(&status) > 0 && status == 0);
}

void the_driver_serves_all(void) {
  address block;
  OK(cuMemAlloc_v2(&block, MIB));
  CHECK(imitation_owns(block));
  OK(cuMemFree_v2(block));
  OK(cuMemAllocAsync(&block, MIB, NULL));
  CHECK(imitation_owns(block));
}

int main(int count, char **arguments) {
  CHECK(count == 2);
  alarm(60);
  OK(cuInit(0));
  context = enter(0);
  void (*run_case)(void) = dlsym(dlopen(NULL, RTLD_NOW), arguments[1]);
  CHECK(run_case != NULL);
  run_case();
  CHECK(imitation_bad_handles() == 0);
  return 0;
}
