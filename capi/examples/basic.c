// The life of a pool. It runs on GPU 0, or with the argument "host" on a 1 GiB card in host memory.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "vmpool.h"

#define MIB ((size_t)1 << 20)

static void expect(vmpool_status expected, vmpool_status status) {
  if (status != VMPOOL_OK) printf("refused: %s\n", vmpool_last_error());
  if (status != expected) exit(1);
}

static void show(const vmpool_pool *pool, const char *moment) {
  vmpool_stats stats = {.struct_size = sizeof stats};
  expect(VMPOOL_OK, vmpool_get_stats(pool, &stats));
  printf("%s: %zu MiB live, %zu MiB held\n", moment, stats.live_bytes / MIB, stats.held_bytes / MIB);
}

int main(int argc, char **argv) {
  vmpool_options options = {.struct_size = sizeof options, .limit_bytes = 256 * MIB};
  if (argc > 1 && strcmp(argv[1], "host") == 0) options.host_card_bytes = 1024 * MIB;
  vmpool_pool *pool;
  expect(VMPOOL_OK, vmpool_create(&options, &pool));

  // Fill the limit, then free two blocks that are not neighbours.
  void *stream = NULL, *blocks[4], *large;
  for (int i = 0; i < 4; i++) expect(VMPOOL_OK, vmpool_alloc(pool, 64 * MIB, stream, &blocks[i]));
  expect(VMPOOL_OUT_OF_MEMORY, vmpool_alloc(pool, 128 * MIB, stream, &large));
  expect(VMPOOL_OK, vmpool_free(blocks[0]));
  expect(VMPOOL_OK, vmpool_free(blocks[2]));
  expect(VMPOOL_UNKNOWN_POINTER, vmpool_free(blocks[2]));
  show(pool, "with two holes");

  // The memory of the two holes becomes one block.
  expect(VMPOOL_OK, vmpool_alloc(pool, 128 * MIB, stream, &large));
  show(pool, "with the holes joined");

  expect(VMPOOL_OK, vmpool_free(blocks[1]));
  expect(VMPOOL_OK, vmpool_free(blocks[3]));
  expect(VMPOOL_OK, vmpool_free(large));
  expect(VMPOOL_OK, vmpool_trim(pool));
  show(pool, "trimmed");
  vmpool_destroy(pool);
}
