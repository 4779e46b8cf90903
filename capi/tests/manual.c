// Runs one example of docs/c.md, which is in the file EXAMPLE, on a card in host memory. This
// declares what the examples take for granted.

#include <stdio.h>

#include "vmpool.h"

#define vmpool_create(options, pool) \
  ((options)->host_card_bytes = (size_t)16 << 30, vmpool_create(options, pool))

// Nothing of CUDA's runs. The test has replaced each kernel's name and <<<...>>> with `launch`.
#define launch(...) (void)0
#define cudaMemcpyAsync(...) (void)0
#define cudaStreamDestroy(stream) (void)0

vmpool_pool *pool;
vmpool_vector *cache;
vmpool_graph_memory *memory;
vmpool_capture_scope *scope;
vmpool_import_handle *import;
void *stream, *producer, *consumer, *block, *address, *to, *from;
size_t bytes = 1 << 20, size = 1 << 20, tokens = 1000, token_bytes = 4096;

static int example(void) {
#include EXAMPLE
  return 0;
}

int main(void) {
  vmpool_options options = {.struct_size = sizeof options};
  int failed = vmpool_create(&options, &pool) || vmpool_alloc(pool, size, stream, &block) ||
               vmpool_alloc(pool, size, stream, &to) || vmpool_alloc(pool, size, stream, &from) ||
               example();
  // Most examples check no status, but any failed call leaves its message.
  fputs(vmpool_last_error(), stderr);
  return failed || *vmpool_last_error() != '\0';
}
