// A job that does as its input says, and answers each line with a number.
#include <poll.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "driver.h"

int main(void) {
  alarm(120);
  handle context;
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, 0));
  OK(cuCtxSetCurrent(context));

  // Only a mempool's threshold keeps a cache for long.
  handle mempool;
  OK(cuDeviceGetDefaultMemPool(&mempool, 0));
  OK(cuMemPoolSetAttribute(mempool, 4, &(uint64_t){UINT64_MAX}));

  address block = 0;
  char line[64], name[16];
  while (fgets(line, sizeof line, stdin)) {
    size_t size, answer = 0;
    if (sscanf(line, "alloc %zu", &size) == 1) {
      answer = cuMemAllocAsync(&block, size * GIB, NULL);
    } else if (sscanf(line, "name %15s", name) == 1) {
      OK(prctl(PR_SET_NAME, name));
    } else if (!strcmp(line, "free\n")) {
      OK(cuMemFree_v2(block));
    } else if (!strcmp(line, "room\n")) {
      OK(cuMemGetInfo_v2(&answer, &size));
      answer /= GIB;
    } else if (!strcmp(line, "reset\n")) {
      OK(cuMemAllocAsync(&block, MIB, NULL));  // This keeps the old pool from being dropped.
      OK(cuDevicePrimaryCtxReset_v2(0));
      OK(cuDevicePrimaryCtxRetain(&context, 0));
      OK(cuCtxSetCurrent(context));
    } else {
      CHECK(!strcmp(line, "fork\n"));
      // The child has run its fork handlers by the time that it answers, and lasts as long as the input.
      if (fork() != 0) continue;
      CHECK(write(1, "0\n", 2) == 2);
      _exit(poll(&(struct pollfd){.fd = 0}, 1, 120000));
    }
    printf("%zu\n", answer);
    fflush(stdout);
  }
  CHECK(imitation_bad_handles() == 0);
}
