// A program tries to unload the library, whose path is in LIBRARY, after making a pool.

#include <assert.h>
#include <dlfcn.h>

#include "vmpool.h"

int main(void) {
  void *library = dlopen(LIBRARY, RTLD_NOW);
  __typeof__(&vmpool_create) create = dlsym(library, "vmpool_create");
  vmpool_options options = {.struct_size = sizeof options, .lazy = true};
  vmpool_pool *pool;
  assert(create(&options, &pool) == VMPOOL_OK);
  assert(dlclose(library) == 0);
  assert(dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD) != NULL);
}
