// Five memory bugs for compute-sanitizer to find. The argument picks one, from 0 to 4.
#include "demo.cuh"

__global__ void write_to(volatile int* word) { *word = 1; }
__global__ void read_from(volatile int* word) { (void)*word; }

int main(int count, char** arguments) {
  int *block, *next;
  check(cudaMalloc(&block, 1000 * sizeof(int)));
  check(cudaMallocAsync(&next, 1000 * sizeof(int), nullptr));
  switch (count > 1 ? std::atoi(arguments[1]) : -1) {
    case 0: write_to<<<1, 1>>>(block + 1000); break;
    case 1: read_from<<<1, 1>>>(block + 1000); break;
    case 2: write_to<<<1, 1>>>(next + 1000); break;
    case 3: check(cudaFree(block)), write_to<<<1, 1>>>(block); break;
    case 4: check(cudaFreeAsync(next, nullptr)), check(cudaDeviceSynchronize()), read_from<<<1, 1>>>(next);
  }
  cudaDeviceSynchronize();
}
