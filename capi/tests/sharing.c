// A parent exports a block and frees it, while its child has it imported. A host card's memory can
// be read and written in place.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vmpool.h"

#define CHECK(holds) \
  if (!(holds)) fprintf(stderr, "line %d: %s\n", __LINE__, vmpool_last_error()), exit(1)

enum { SIZE = 3000000 };

static const vmpool_options options = {.struct_size = sizeof options, .host_card_bytes = 1 << 30};
static vmpool_pool *pool;
static int other;

static void meet(void) {
  char byte = 0;
  CHECK(write(other, &byte, 1) == 1 && read(other, &byte, 1) == 1);
}

static size_t held_after_trim(void) {
  vmpool_stats stats = {.struct_size = sizeof stats};
  CHECK(!vmpool_trim(pool) && !vmpool_get_stats(pool, &stats));
  return stats.held_bytes;
}

static void exporter(void) {
  vmpool_ticket ticket, again, zeros = {{0}};
  void *block, *next;
  CHECK(!vmpool_alloc(pool, SIZE, NULL, &block));
  CHECK(vmpool_export(block, &ticket) == VMPOOL_INVALID_ARGUMENT);
  CHECK(strstr(vmpool_last_error(), "vmpool_alloc_dedicated"));
  CHECK(!vmpool_export_with_neighbours(block, &ticket) && !vmpool_free(block));
  CHECK(!vmpool_alloc_dedicated(pool, SIZE, NULL, &block));
  memset(block, 1, SIZE);
  CHECK(!vmpool_export(block, &ticket) && !vmpool_export(block, &again));
  CHECK(!memcmp(&ticket, &again, sizeof ticket));
  CHECK(vmpool_export(block, NULL) == VMPOOL_INVALID_ARGUMENT);
  CHECK(write(other, &ticket, sizeof ticket) == sizeof ticket);
  meet();
  CHECK(((char *)block)[0] == 2 && !vmpool_free(block));
  CHECK(vmpool_export(block, &again) == VMPOOL_UNKNOWN_POINTER);
  CHECK(!memcmp(&again, &zeros, sizeof zeros));
  CHECK(!vmpool_alloc(pool, SIZE, NULL, &next));
  memset(next, 3, SIZE);
  CHECK(!vmpool_free(next) && held_after_trim() >= SIZE);
  meet();
  meet();
  CHECK(held_after_trim() == 0);
}

static void importer(void) {
  vmpool_ticket ticket, zeros = {{0}};
  vmpool_import_handle *import, *second;
  void *block, *address;
  size_t size;
  CHECK(read(other, &ticket, sizeof ticket) == sizeof ticket);
  CHECK(vmpool_import(pool, &zeros, &import, &block, &size) == VMPOOL_INVALID_ARGUMENT);
  CHECK(vmpool_import(NULL, &ticket, &import, &block, &size) == VMPOOL_INVALID_ARGUMENT);
  CHECK(vmpool_import(pool, NULL, &import, &block, &size) == VMPOOL_INVALID_ARGUMENT);
  CHECK(vmpool_import(pool, &ticket, NULL, &block, &size) == VMPOOL_INVALID_ARGUMENT);
  CHECK(vmpool_import(pool, &ticket, &import, NULL, &size) == VMPOOL_INVALID_ARGUMENT);
  CHECK(!vmpool_import(pool, &ticket, &import, &block, &size) && size == SIZE);
  CHECK(!vmpool_import(pool, &ticket, &second, &address, NULL) && address != block);
  vmpool_import_close(second);
  vmpool_import_close(NULL);
  CHECK(vmpool_free(block) == VMPOOL_UNKNOWN_POINTER && held_after_trim() == 0);
  ((char *)block)[0] = 2;
  meet();
  meet();
  CHECK(vmpool_import(pool, &ticket, &second, &address, &size) == VMPOOL_FAILED);
  CHECK(strstr(vmpool_last_error(), "freed") && !second && !address && size == 0);
  vmpool_destroy(pool);
  CHECK(((char *)block)[0] == 2 && ((char *)block)[SIZE - 1] == 1);
  vmpool_import_close(import);
  meet();
}

int main(void) {
  int ends[2], status;
  CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
  int is_child = fork() == 0;
  other = ends[is_child];
  close(ends[!is_child]);
  CHECK(!vmpool_create(&options, &pool));
  if (is_child) return importer(), 0;
  exporter();
  return wait(&status) < 0 || status != 0;
}
