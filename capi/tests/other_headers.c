// A program built with another header has shorter or longer structures. Here each has garbage in
// its padding, and ends where an inaccessible page begins.

#include <assert.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmpool.h"

#define MIB ((size_t)1 << 20)

// Its `struct_size` is set.
static void *of_size(size_t size) {
  size_t page = sysconf(_SC_PAGESIZE);
  char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert(pages != MAP_FAILED);
  memset(pages, 0xA5, page);
  assert(mprotect(pages + page, page, PROT_NONE) == 0);
  return memcpy(pages + page - size, &size, sizeof size);
}

static void use(size_t options_size, size_t stats_size) {
  vmpool_options *options = of_size(options_size);
  options->device = 0;
  options->lazy = false;
  options->limit_bytes = 64 * MIB;
  options->headroom_bytes = options->max_chunk_bytes = 0;
  options->host_card_bytes = 1024 * MIB;
  options->trace_path = NULL;

  vmpool_pool *pool;
  void *block;
  if (options_size > sizeof *options)
    assert(vmpool_create(options, &pool) == VMPOOL_INVALID_ARGUMENT);  // A later field is set.
  size_t first = offsetof(vmpool_options, compact);
  memset((char *)options + first, 0, options_size - first);
  assert(vmpool_create(options, &pool) == VMPOOL_OK);
  assert(vmpool_alloc(pool, 65 * MIB, NULL, &block) == VMPOOL_OUT_OF_MEMORY);
  assert(vmpool_alloc(pool, 64 * MIB, NULL, &block) == VMPOOL_OK);

  vmpool_stats *stats = of_size(stats_size);
  assert(vmpool_get_stats(pool, stats) == VMPOOL_OK && stats->struct_size == stats_size);
  assert(stats->live_bytes == 64 * MIB && stats->limit_bytes == 64 * MIB);
  for (size_t at = sizeof *stats; at < stats_size; ++at) assert(((char *)stats)[at] == 0);
  vmpool_free(block);
  vmpool_destroy(pool);
}

int main(void) {
  for (size_t more = 0; more <= sizeof(vmpool_stats); more += 8)
    use(offsetof(vmpool_options, compact) + more, offsetof(vmpool_stats, waiting_bytes) + more);
}
