// As many threads as the argument says allocate side by side, each on its own stream. Each does the
// same work, so with perfect scaling the time is that of one.
#include <sched.h>
#include <unistd.h>

#include <thread>
#include <vector>

#include "demo.cuh"

void churn(int core) {
  cpu_set_t own{};  // compare.py keeps its programs on one core.
  CPU_SET(core % sysconf(_SC_NPROCESSORS_ONLN), &own);
  sched_setaffinity(0, sizeof own, &own);
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (size_t round = 0; round < 20'000; round++) {
    void* block;
    check(cudaMallocAsync(&block, (round % 16 + 1) << 10, stream));
    check(cudaFreeAsync(block, stream));
  }
  check(cudaStreamDestroy(stream));
}

int main(int count, char** arguments) {
  const int wanted = count > 1 ? std::atoi(arguments[1]) : 1;
  measure([=] {
    std::vector<std::thread> threads;
    for (int n = 0; n < wanted; n++) threads.emplace_back(churn, n);
    for (std::thread& thread : threads) thread.join();
    return Word(threads.size());
  });
}
