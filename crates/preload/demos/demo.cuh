// What the CUDA C++ demonstrations share. Each prints the two lines that compare.py reads.
#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>

using Word = unsigned long long;

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
  std::exit(1);
}

// Runs `pass` several times, and prints its last result and its shortest time.
template <typename Pass>
void measure(Pass pass, int times = 6) {
  Word result = 0;
  double shortest = INFINITY;
  while (times-- > 0) {
    const auto start = std::chrono::steady_clock::now();
    result = pass();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    shortest = std::fmin(shortest, time.count());
  }
  std::printf("result %llu\nseconds %.6f\n", result, shortest);
}
