// Turns a failed call of the C library into a PyTorch exception.
#pragma once

#include <c10/util/Exception.h>

#include "vmpool.h"

namespace vmpool_torch {

inline void check(vmpool_status status) {
  TORCH_CHECK(status == VMPOOL_OK, "vmpool: ", vmpool_last_error());
}

}  // namespace vmpool_torch
