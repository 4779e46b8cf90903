// The library's calls for trims that may be put off. They are no part of its public header.
#pragma once

#include "vmpool.h"

// Trims now, or later if the last calls from `place`, a hash of the stack, have proved needless.
extern "C" vmpool_status vmpool_request_trim(const vmpool_pool* pool, uint64_t place);

// Completes every trim that was put off. Reading a pool's statistics does so too, for that pool.
extern "C" void vmpool_complete_trims();
