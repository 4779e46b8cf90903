// The library's calls that are no part of its public header. capi/src/internal.rs defines them.
#pragma once

#include "vmpool.h"

extern "C" {

// Whether this process was forked from one that had opened a pool.
bool vmpool_is_forked();

// Trims now, or later if the last calls from `place`, a hash of the stack, have proved needless.
vmpool_status vmpool_request_trim(const vmpool_pool* pool, uint64_t place);

// Completes every trim that was put off. Reading a pool's statistics does so too, for that pool.
void vmpool_complete_trims();

// Keeps a pointer of ours in the library's table of blocks. The address need not start one of its
// blocks. If it does, take the pointer out again before the block is freed.
vmpool_status vmpool_set_user_data(const void* address, void* data);

// Both return null if there is none.
void* vmpool_get_user_data(const void* address);
void* vmpool_take_user_data(const void* address);

// Stores up to `capacity` of those pointers, in no particular order, and returns how many.
size_t vmpool_list_user_data(void** list, size_t capacity);
}
