// Keeps a daemon thread from aborting the process as Python exits.
//
// Before 3.14, Python ends such a thread with `pthread_exit` when it next asks for the GIL. PyTorch
// asks in a destructor, so the unwinding ends in `std::terminate`, with no exception. Later
// releases put the thread to sleep for good, and so does this.
#pragma once

#include <cxxabi.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <thread>

namespace vmpool_torch {

// Call on the thread that is about to end the interpreter.
inline void park_ended_threads() {
  static const std::thread::id exiting = std::this_thread::get_id();
  static const std::terminate_handler usual = std::get_terminate();
  std::set_terminate([] {
    while (std::this_thread::get_id() != exiting && abi::__cxa_current_exception_type() == nullptr)
      pause();
    usual();
    std::abort();
  });
}

}  // namespace vmpool_torch
