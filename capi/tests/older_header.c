// A program built with the oldest header has shorter structures. Here each has garbage in its
// padding, and ends where an inaccessible page begins.

#include <assert.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "vmpool.h"

#define MIB ((size_t)1 << 20)

// Its `struct_size` is set.
static void *short_struct(size_t size) {
  size_t page = sysconf(_SC_PAGESIZE);
  char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert(pages != MAP_FAILED);
  memset(pages, 0xA5, page);
  assert(mprotect(pages + page, page, PROT_NONE) == 0);
  return memcpy(pages + page - size, &size, sizeof size);
}

int main(void) {
  vmpool_options *options = short_struct(offsetof(vmpool_options, compact));
  options->device = 0;
  options->lazy = false;
  options->limit_bytes = 64 * MIB;
  options->headroom_bytes = options->max_chunk_bytes = 0;
  options->host_card_bytes = 1024 * MIB;
  options->trace_path = NULL;

  vmpool_pool *pool;
  void *block;
  assert(vmpool_create(options, &pool) == VMPOOL_OK);
  assert(vmpool_alloc(pool, 65 * MIB, NULL, &block) == VMPOOL_OUT_OF_MEMORY);
  assert(vmpool_alloc(pool, 64 * MIB, NULL, &block) == VMPOOL_OK);

  vmpool_stats *stats = short_struct(offsetof(vmpool_stats, waiting_bytes));
  assert(vmpool_get_stats(pool, stats) == VMPOOL_OK);
  assert(stats->live_bytes == 64 * MIB && stats->limit_bytes == 64 * MIB);
}
