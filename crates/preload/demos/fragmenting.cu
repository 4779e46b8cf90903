// The `comb` scenario of `vmpool bench` on cudaMallocAsync, with 87% of the free card live at the end.
//
// A large block comes and goes, blocks of 24 MiB take its place, and every other one goes. Then the
// large block comes back, and fits only if the holes can be used.
#include <vector>

#include "demo.cuh"

constexpr size_t TOOTH = size_t{24} << 20;

// As a careful program does, it waits, trims and tries again before it gives up.
char* allocate(size_t size) {
  char* block;
  if (cudaMallocAsync(&block, size, nullptr) == cudaSuccess) return block;
  cudaGetLastError();
  cudaMemPool_t pool;
  check(cudaDeviceSynchronize());
  check(cudaDeviceGetDefaultMemPool(&pool, 0));
  check(cudaMemPoolTrimTo(pool, 0));
  check(cudaMallocAsync(&block, size, nullptr));
  return block;
}

bool ends_in(char* block, size_t size, char expected) {
  char last;
  check(cudaMemcpy(&last, block + size - 1, 1, cudaMemcpyDeviceToHost));
  return last == expected;
}

int main() {
  size_t free, total;
  check(cudaMemGetInfo(&free, &total));
  const size_t count = free / 100 * 58 / TOOTH, size = count * TOOTH;
  measure([&] {
    check(cudaFreeAsync(allocate(size), nullptr));
    std::vector<char*> teeth(count);
    for (char*& tooth : teeth) check(cudaMemsetAsync(tooth = allocate(TOOTH), 1, TOOTH));
    for (size_t n = 0; n < count; n += 2) check(cudaFreeAsync(teeth[n], nullptr));

    char* large = allocate(size);
    check(cudaMemsetAsync(large, 2, size));
    bool is_intact = ends_in(large, size, 2);
    for (size_t n = 1; n < count; n += 2) {
      is_intact &= ends_in(teeth[n], TOOTH, 1);
      check(cudaFreeAsync(teeth[n], nullptr));
    }
    check(cudaFreeAsync(large, nullptr));
    check(is_intact ? cudaSuccess : cudaErrorUnknown);
    return Word{is_intact};
  }, 2);
}
