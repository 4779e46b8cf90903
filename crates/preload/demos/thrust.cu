// Sorts vectors of varying length. Thrust takes them, and its scratch space, from cudaMalloc.
#include <thrust/device_vector.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include "demo.cuh"

struct Scramble {
  __host__ __device__ Word operator()(Word index) const { return index * 2654435761u % 1000003; }
};

int main() {
  measure([] {
    Word sum = 0;
    for (int round = 0; round < 500; round++) {
      thrust::device_vector<Word> keys(100000 + round % 50 * 20000);
      thrust::tabulate(keys.begin(), keys.end(), Scramble());
      thrust::sort(keys.begin(), keys.end());
      sum += thrust::reduce(keys.begin(), keys.begin() + keys.size() / 2);
    }
    return sum;
  });
}
