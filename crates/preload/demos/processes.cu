// A parent shares blocks with a child by legacy IPC handles, and then frees the card for another.
// A child is this program again, with an argument.
#include <cstring>
#include <string>

#include "demo.cuh"

__global__ void add_one(Word* words, size_t count) {
  for (size_t n = threadIdx.x; n < count; n += blockDim.x) words[n]++;
}

struct Offer {
  cudaIpcMemHandle_t handle;
  size_t count;
};

int add_to_each_offer() {
  for (Offer offer; std::fread(&offer, sizeof offer, 1, stdin) == 1;) {
    void* words;
    check(cudaIpcOpenMemHandle(&words, offer.handle, cudaIpcMemLazyEnablePeerAccess));
    add_one<<<1, 256>>>(static_cast<Word*>(words), offer.count);
    check(cudaDeviceSynchronize());
    check(cudaIpcCloseMemHandle(words));
  }
  return 0;
}

void* take_most_of_the_card() {
  size_t free, total;
  void* block;
  check(cudaMemGetInfo(&free, &total));
  check(cudaMalloc(&block, total / 4 * 3));
  return block;
}

int main(int count, char** arguments) {
  if (count > 1 && !std::strcmp(arguments[1], "add")) return add_to_each_offer();
  if (count > 1) return take_most_of_the_card() == nullptr;

  // With this variable set, the child that gets the handles runs with that command before it.
  const char* prefix = std::getenv("IMPORTER_PREFIX");
  const std::string self = arguments[0];
  FILE* child = popen(((prefix ? prefix : "") + (" " + self + " add")).c_str(), "w");
  Word *blocks[12], sum = 0;
  for (size_t n = 0; n < 12; n++) {
    Offer offer{{}, size_t{3} << 2 * n};
    check(cudaMalloc(&blocks[n], offer.count * sizeof(Word)));
    check(cudaMemset(blocks[n], 0, offer.count * sizeof(Word)));
    check(cudaDeviceSynchronize());
    check(cudaIpcGetMemHandle(&offer.handle, blocks[n]));
    std::fwrite(&offer, sizeof offer, 1, child);
  }
  if (pclose(child) != 0) return 1;
  for (size_t n = 0; n < 12; n++) {
    Word last;
    check(cudaMemcpy(&last, blocks[n] + (size_t{3} << 2 * n) - 1, sizeof last, cudaMemcpyDefault));
    check(cudaFree(blocks[n]));
    sum += last;
  }

  check(cudaFree(take_most_of_the_card()));
  if (std::system((self + " take").c_str()) != 0) return 1;
  std::printf("result %llu\nseconds 0\n", sum);
}
