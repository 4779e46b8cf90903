// Cases in which the work that one thread waits for ends only when another has gone on, or a capture
// stands in the way of a wait.
#include <signal.h>

#include "cases.h"

static void *(*meanwhile)(void *);
static bool has_gone_on;

static void run_meanwhile(void) {
  on_another_thread(meanwhile, NULL);
  has_gone_on = true;
}

static void during_next_wait(void *(*step)(void *)) {
  meanwhile = step, has_gone_on = false;
  imitation_during_next_wait(run_meanwhile);
}

static void *capture_and_allocate(void *unused) {
  handle graph;
  OK(cuCtxSetCurrent(context));
  handle stream = new_stream();
  OK(cuStreamBeginCapture_v2(stream, THREAD_LOCAL_CAPTURE));
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuMemFreeAsync(ordered(1000, stream), stream));
  return unused;
}

void a_free_that_waits_holds_up_no_capture(void) {
  address block = plain(MIB);
  during_next_wait(capture_and_allocate);
  OK(cuMemFree_v2(block));
  CHECK(has_gone_on);
}

static void *enable_peer_and_capture(void *unused) {
  handle graph;
  enter(1);
  OK(cuCtxEnablePeerAccess(context, 0));
  OK(cuCtxSetCurrent(context));
  handle stream = new_stream();
  OK(cuStreamBeginCapture_v2(stream, THREAD_LOCAL_CAPTURE));
  OK(cuStreamEndCapture(stream, &graph));
  return unused;
}

// The limit is 64 MiB.
void a_wait_for_memory_holds_up_no_peer_and_no_capture(void) {
  handle busy = new_stream();
  address block = ordered(64 * MIB, busy);
  uint64_t chunk;
  hold_back(busy);
  OK(cuMemFreeAsync(block, busy));
  during_next_wait(enable_peer_and_capture);
  OK(cuMemCreate(&chunk, 64 * MIB, &(chunk_properties){.kind = 1, .location_kind = 1}, 0));
  CHECK(has_gone_on);
}

void a_free_beside_a_capture_needs_no_room(void) {
  leave_only(64 * MIB);
  handle capturing = new_stream(), busy = new_stream(), graph;
  size_t all = free_bytes();
  address block = plain(all);
  handle passed = hold_back(busy);
  OK(cuStreamBeginCapture_v2(capturing, RELAXED_CAPTURE));
  OK(cuMemFree_v2(block));
  OK(cuStreamEndCapture(capturing, &graph));
  plain(all);
  OK(cuEventQuery(passed));
}

static void *destroy(void *stream) {
  OK(cuStreamDestroy_v2(stream));
  return NULL;
}

void a_capture_ends_though_another_thread_destroys_its_stream(void) {
  for (int is_freed = 0; is_freed < 2; is_freed++) {
    handle stream = new_stream();
    address block = ordered(MIB, stream);
    OK(cuStreamBeginCapture_v2(stream, THREAD_LOCAL_CAPTURE));
    on_another_thread(destroy, stream);
    if (is_freed) OK(cuMemFree_v2(block));
    plain(MIB);
  }
}

void a_free_spares_a_recapture(void) {
  handle stream = new_stream(), graph;
  address block = plain(MIB);
  OK(cuStreamBeginCapture_v2(stream, RELAXED_CAPTURE));
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuStreamBeginRecaptureToGraph(stream, RELAXED_CAPTURE, graph, NULL, NULL));
  OK(cuMemFree_v2(block));
  OK(cuStreamEndCapture(stream, &graph));
}

// Two blocking streams are independent, unless something is queued on the legacy stream between them.
static void check_streams_stay_apart(handle freed_on, void (*pause)(void)) {
  handle first, second;
  OK(cuStreamCreate(&first, 0));
  OK(cuStreamCreate(&second, 0));
  OK(cuMemFreeAsync(ordered(8 * MIB, freed_on), freed_on));
  OK(cuCtxSynchronize());
  handle passed = hold_back(first);
  pause();
  OK(cuStreamSynchronize(second));
  CHECK(cuEventQuery(passed) == NOT_READY);
}

// Nothing shows that the sweeper has left the cache alone, so this outlasts three of its periods.
static void long_pause(void) { usleep(1600 * 1000); }
static void start_a_child(void) { OK(system("true")); }

void a_sweep_joins_no_streams(void) { check_streams_stay_apart(NULL, long_pause); }
void a_child_joins_no_per_thread_streams(void) { check_streams_stay_apart(PER_THREAD, start_a_child); }
void a_child_joins_no_streams(void) { check_streams_stay_apart(NULL, start_a_child); }

void the_program_gets_a_signal_that_it_waits_for(void) {
  plain(MIB);
  sigset_t set;
  int taken;
  OK(sigemptyset(&set) || sigaddset(&set, SIGTERM) || pthread_sigmask(SIG_BLOCK, &set, NULL));
  OK(kill(getpid(), SIGTERM) || sigwait(&set, &taken));
  CHECK(taken == SIGTERM);
}

static void *trim_for_good(void *mempool) {
  OK(cuCtxSetCurrent(context));
  for (;;) cuMemPoolTrimTo(mempool, 0);
  return NULL;
}

void a_trim_spares_another_contexts_capture(void) {
  ordered(512, NULL);
  handle mempool = set_threshold(0, 0), graph;
  enter(1);
  handle stream = new_stream();
  pthread_t thread;
  OK(pthread_create(&thread, NULL, trim_for_good, mempool));
  for (int round = 0; round < 20000; ++round) {
    OK(cuStreamBeginCapture_v2(stream, 0));
    OK(cuStreamEndCapture(stream, &graph));
  }
  _exit(0);
}
