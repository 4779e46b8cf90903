// A caller with the declarations of version 0.1.0. Its options have garbage in their padding, and
// end where an unreadable page begins.

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)

typedef struct {
  size_t struct_size;
  uint32_t device;
  bool lazy;
  size_t limit_bytes, headroom_bytes, max_chunk_bytes, host_card_bytes;
  const char *trace_path;
} vmpool_options;

typedef struct vmpool_pool vmpool_pool;
enum { VMPOOL_OK = 0, VMPOOL_OUT_OF_MEMORY = 2 };
int32_t vmpool_create(const vmpool_options *options, vmpool_pool **pool);
int32_t vmpool_alloc(const vmpool_pool *pool, size_t size, void *stream, void **block);

int main(void) {
  size_t page = sysconf(_SC_PAGESIZE);
  char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert(pages != MAP_FAILED);
  memset(pages, 0xA5, page);
  assert(mprotect(pages + page, page, PROT_NONE) == 0);

  vmpool_options *options = (vmpool_options *)(pages + page) - 1;
  options->struct_size = sizeof *options;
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
}
