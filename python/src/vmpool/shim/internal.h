// The library's calls that are no part of its public header. capi/src/internal.rs defines them,
// but for the last, which is in python/extension.
#pragma once

#include "vmpool.h"

extern "C" {

// Whether this process was forked from one that had opened a pool.
bool vmpool_is_forked();

// Trims now, or later if the last calls from `place`, a hash of the stack, have proved needless.
vmpool_status vmpool_request_trim(const vmpool_pool* pool, uint64_t place);

// Completes every trim that was put off. Reading a pool's statistics does so too, for that pool.
void vmpool_complete_trims();

// Whether this thread's allocations would be refused, since the pool or their tag is asleep.
bool vmpool_is_own_tag_asleep(const vmpool_pool* pool);

// Whether the pool has any overflow. Unlike the statistics, it completes no trim.
bool vmpool_is_overflowing(const vmpool_pool* pool);

// Keeps a pointer of ours in the library's table of blocks, until it is cleared or the block is
// freed. The address need not start one of the library's blocks.
vmpool_status vmpool_set_user_data(const void* address, void* data);
void vmpool_clear_user_data(const void* address);

// Null if there is none.
void* vmpool_get_user_data(const void* address);

// As `vmpool_record_use`, for the `GrowableArray` at `address`, if there is one.
vmpool_status vmpool_record_view_use(const void* address, void* stream);
}
