// Cases with more than one process. A child is this program again, with a case of its own.
#include <spawn.h>

#include "cases.h"

extern char **environ;

static void send_handle(address block) {
  ipc_handle handle;
  OK(cuIpcGetMemHandle(&handle, block));
  FILE *file = fopen("handle", "w");
  CHECK(file && fwrite(&handle, sizeof handle, 1, file) == 1 && fclose(file) == 0);
}

static ipc_handle receive_handle(void) {
  ipc_handle handle;
  FILE *file = fopen("handle", "r");
  CHECK(file && fread(&handle, sizeof handle, 1, file) == 1);
  return handle;
}

void child_that_adds_one(void) {
  address block, again, start;
  size_t size;
  OK(cuIpcOpenMemHandle_v2(&block, receive_handle(), 1));
  OK(cuIpcOpenMemHandle_v2(&again, receive_handle(), 1));
  OK(cuMemGetAddressRange_v2(&start, &size, block + 999));
  CHECK(again == block && start == block && size % MIB == 1000);
  OK(cuIpcCloseMemHandle(block));
  OK(cuMemsetD8Async(block + size - 1, first_byte(block, NULL) + 1, 1, NULL));
  OK(cuIpcCloseMemHandle(block));
  CHECK(cuIpcCloseMemHandle(block) == INVALID_VALUE);
}

void child_that_is_refused(void) {
  address block;
  CHECK(cuIpcOpenMemHandle_v2(&block, receive_handle(), 1) == INVALID_VALUE);
}

void processes_share_blocks_by_legacy_handles(void) {
  plain(1000);
  for (size_t size = 1000; size < 100 * MIB; size += 70 * MIB) {
    address block = plain(size);
    check_usable(block, NULL);
    send_handle(block + 1);
    OK(system("linked child_that_adds_one"));
    CHECK(first_byte(block + size - 1, NULL) == 8);
    OK(system("env -u VMPOOL_RUN linked child_that_is_refused"));
    OK(cuMemFree_v2(block));
  }
  OK(system("linked child_that_is_refused"));

  ipc_handle handle;
  address managed;
  CHECK(cuIpcGetMemHandle(&handle, ordered(MIB, NULL)) == INVALID_VALUE);
  CHECK(cuIpcGetMemHandle(NULL, plain(MIB)) == INVALID_VALUE);
  OK(cuMemAllocManaged(&managed, MIB, 1));
  OK(cuIpcGetMemHandle(&handle, managed));
}

void child_that_outstays_a_reset(void) {
  address block;
  OK(cuIpcOpenMemHandle_v2(&block, receive_handle(), 1));
  CHECK(write(1, "", 1) == 1);
  char byte;
  FILE *go = fopen("go", "r");
  CHECK(go && fread(&byte, 1, 1, go) == 0);
  OK(cuIpcCloseMemHandle(block));
}

// The pool's own thread takes the importer's leave, and with that drops the pool.
void an_import_that_ends_after_a_reset_touches_no_dead_context(void) {
  size_t in_use = imitation_bytes();
  send_handle(plain(64 * MIB));
  OK(system("mkfifo go"));
  FILE *child = popen("linked child_that_outstays_a_reset", "r");
  CHECK(child && fgetc(child) == 0);
  OK(cuDevicePrimaryCtxReset_v2(0));
  enter(0);
  OK(fclose(fopen("go", "w")));
  OK(pclose(child));
  while (imitation_bytes() > in_use) usleep(1000);
}

void child_that_needs_the_card(void) {
  address block;
  OK(cuMemAlloc_v2(&block, GIB));
}

// The processes have one card, of which each context takes 512 MiB.
void a_child_can_have_what_its_parent_has_freed(void) {
  char *command = "linked child_that_needs_the_card";
  char *words[] = {"/bin/sh", "-c", command, NULL};
  leave_only(2 * GIB);
  for (volatile int way = 0; way < 6; way++) {
    OK(cuMemFree_v2(plain(GIB)));
    pid_t child = 1;
    int status;
    switch (way) {
      case 0: OK(system(command)); continue;
      case 1: OK(pclose(popen(command, "r"))); continue;
      case 2: OK(posix_spawn(&child, *words, NULL, NULL, words, environ)); break;
      case 3: OK(posix_spawnp(&child, *words, NULL, NULL, words, environ)); break;
      case 4: child = fork(); break;
      case 5: child = vfork(); break;
    }
    if (child == 0) _exit(execv(*words, words));
    CHECK(waitpid(child, &status, 0) == child && status == 0);
  }
}
