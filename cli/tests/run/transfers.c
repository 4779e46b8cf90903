// Cases on copies and fills.
#include "cases.h"

// It holds for the driver's own allocations too.
void a_copy_or_fill_that_is_longer_than_its_block_is_refused(void) {
  static char host[2000];
  address block, next;
  OK(cuMemAlloc_v2(&block, 1000));
  OK(cuMemAlloc_v2(&next, 2000));
  OK(cuMemsetD8_v2(next, 7, 2000));
  for (size_t more = 0; more < 2; more++) {
    int expected = more ? INVALID_VALUE : 0;
    CHECK(cuMemsetD8_v2(block, 1, 1000 + more) == expected);
    CHECK(cuMemsetD8Async(block + 999, 1, 1 + more, NULL) == expected);
    CHECK(cuMemsetD32Async(block, 1, 250 + more, NULL) == expected);
    CHECK(cuMemcpyHtoDAsync_v2(block, host, 1000 + more, NULL) == expected);
    CHECK(cuMemcpyDtoHAsync_v2(host, block, 1000 + more, NULL) == expected);
    CHECK(cuMemcpyDtoD_v2(block, next, 1000 + more) == expected);
    CHECK(cuMemcpyDtoDAsync_v2(next + 1, block, 1000 + more, NULL) == expected);
  }
  CHECK(first_byte(next, NULL) == 7);
}

void a_rectangle_must_end_within_its_block(void) {
  rectangle copy = {.width = 90, .rows = 9};
  copy.from = (rectangle_side){.kind = 2, .device = plain(MIB), .pitch = 100};
  copy.to = (rectangle_side){.x = 10, .y = 1, .kind = 2, .device = plain(1000), .pitch = 100};
  OK(cuMemcpy2DAsync_v2(&copy, NULL));
  copy.to.x++;
  CHECK(cuMemcpy2DAsync_v2(&copy, NULL) == INVALID_VALUE);
  CHECK(cuMemsetD32Async(copy.to.device, 0, SIZE_MAX / 2, NULL) == INVALID_VALUE);
}

void cards_copy_to_each_other_with_no_peer_access(void) {
  address first = plain(MIB), last = ordered(MIB, NULL);
  check_usable(first, NULL);
  enter(1);
  address theirs = plain(MIB);
  OK(cuMemcpyDtoD_v2(theirs, first, 1));
  OK(cuMemcpyDtoDAsync_v2(last, theirs, 1, new_stream()));
  OK(cuCtxSynchronize());
  OK(cuCtxSetCurrent(context));
  CHECK(first_byte(last, NULL) == 7);
}

void a_copy_between_cards_can_be_captured_and_a_free_waits_for_it(void) {
  address ours = plain(MIB);
  check_usable(ours, NULL);
  enter(1);
  address theirs = plain(MIB);
  handle stream = new_stream(), graph;
  OK(cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE));
  OK(cuMemcpyDtoDAsync_v2(theirs, ours, 1, stream));
  OK(cuStreamEndCapture(stream, &graph));
  handle passed = hold_back(stream);
  OK(cuGraphLaunch(graph, stream));
  OK(cuMemFree_v2(ours));
  OK(cuEventQuery(passed));
  CHECK(first_byte(theirs, stream) == 7);
}

void sync_memops_makes_synchronous_calls_on_its_block_wait(void) {
  enum { SYNC_MEMOPS = 6 };
  address block = plain(MIB), other = plain(MIB);
  OK(cuPointerSetAttribute(&(unsigned){1}, SYNC_MEMOPS, block + 1));
  CHECK(attribute(block, SYNC_MEMOPS) == 1 && attribute(other, SYNC_MEMOPS) == 0);
  handle passed = hold_back(NULL);
  OK(cuMemsetD8_v2(other, 1, 1));
  OK(cuMemsetD8Async(block, 1, 1, NULL));
  CHECK(cuEventQuery(passed) == NOT_READY);
  OK(cuMemcpyDtoD_v2(block, other, 1));
  OK(cuEventQuery(passed));
  OK(cuPointerSetAttribute(&(unsigned){0}, SYNC_MEMOPS, block));
  CHECK(attribute(block, SYNC_MEMOPS) == 0);
}
