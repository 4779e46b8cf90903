// A loop that is bound by cudaMalloc and cudaFree: blocks of 1 to 64 MiB, and hardly any work.
#include "demo.cuh"

__global__ void write_and_add(volatile Word* word, Word value, Word* sum) {
  *word = value;
  *sum += *word;
}

int main() {
  measure([] {
    Word *sum, *block, result;
    check(cudaMalloc(&sum, sizeof(Word)));
    check(cudaMemset(sum, 0, sizeof(Word)));
    for (Word round = 0; round < 2000; round++) {
      const size_t words = (round % 64 + 1) * (1 << 20) / sizeof(Word);
      check(cudaMalloc(&block, words * sizeof(Word)));
      write_and_add<<<1, 1>>>(block + words - 1, round, sum);
      check(cudaFree(block));
    }
    check(cudaMemcpy(&result, sum, sizeof(Word), cudaMemcpyDeviceToHost));
    check(cudaFree(sum));
    return result;
  });
}
