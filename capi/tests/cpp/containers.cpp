// All of vmpool.hpp that needs no CUDA header, on a card in host memory.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <optional>
#include <vmpool.hpp>

#include "expect.hpp"

using vmpool::device_buffer;
using vmpool::device_vector;

template <class T>
constexpr bool only_moves =
    std::is_nothrow_move_constructible_v<T> && std::is_nothrow_move_assignable_v<T> &&
    !std::is_copy_constructible_v<T>;

static_assert(only_moves<device_buffer<>> && only_moves<device_vector<int>>);
static_assert(std::is_nothrow_copy_constructible_v<vmpool::out_of_memory>);
static_assert(!std::is_convertible_v<void*, vmpool::stream_ref>);

constexpr vmpool::stream_ref stream;

vmpool::pool make_pool() {
  vmpool_options options{};
  options.host_card_bytes = 1024 * MiB;
  options.limit_bytes = 64 * MiB;
  return vmpool::pool(options);
}

void the_macros_have_the_crates_version() {
  const auto part = [](int number) { return std::to_string(number); };
  EXPECT(std::strcmp(VMPOOL_VERSION_STRING, VERSION) == 0);
  EXPECT(part(VMPOOL_VERSION_MAJOR) + "." + part(VMPOOL_VERSION_MINOR) + "." +
             part(VMPOOL_VERSION_PATCH) ==
         VERSION);
}

void copies_are_one_pool_and_memory_outlives_them() {
  std::optional<vmpool::pool> first = make_pool(), second = std::move(*first);
  EXPECT(*first == *second && *first != make_pool());
  device_vector<int> vector(0, stream, *first);
  const device_buffer<int> buffer(100, stream, *first);
  first.reset();
  EXPECT(second->stats().live_bytes == 400 && !second->report().empty());
  second.reset();
  vector.push_back(7);
  EXPECT(vector.element(0) == 7);
}

void a_buffer_is_freed_once_by_its_last_owner() {
  const auto pool = make_pool();
  device_buffer<int> kept;
  {
    device_buffer<int> first(MiB, stream, pool);
    const int* address = first.data();
    device_buffer<int> second = std::move(first);
    EXPECT(first.empty() && first.data() == nullptr);
    kept = std::move(second);
    EXPECT(kept.data() == address && kept.end() == address + MiB);
  }
  kept.record_use(stream);
  EXPECT(pool.stats().live_bytes == 4 * MiB);
  kept = device_buffer<int>(0, stream, pool);
  pool.trim();
  EXPECT(kept.data() == nullptr && pool.stats().held_bytes == 0);
}

void a_buffer_has_its_types_alignment() {
  struct alignas(4096) Page {
    char bytes[4096];
  };
  const auto pool = make_pool();
  const device_buffer<> before(1, stream, pool);
  const device_buffer<Page> pages(3, stream, pool);
  EXPECT(reinterpret_cast<std::uintptr_t>(pages.data()) % 4096 == 0);
}

void a_vector_keeps_its_elements_as_it_grows() {
  const auto pool = make_pool();
  std::vector<int> expected(3 * MiB);
  std::iota(expected.begin(), expected.end(), 0);
  device_vector<int> vector(0, stream, pool);
  EXPECT(vector.to_host().empty());
  for (std::size_t count = 1; vector.size() < expected.size(); count *= 3) {
    vector.append(&expected[vector.size()], std::min(count, expected.size() - vector.size()));
  }
  vector.set_element(5, expected[5] = -1);
  vector.pop_back();
  expected.pop_back();
  vector.use_on(stream);
  EXPECT(vector.to_host() == expected && vector.end() == vector.data() + expected.size());

  // A copy would need 100 MiB, which is over the limit.
  vector.resize(10 * MiB);
  vector.resize(15 * MiB);
  EXPECT(vector.element(MiB) == int{MiB} && vector.capacity() >= 15 * MiB);
  vector.clear();
  vector.shrink_to_fit();
  EXPECT(vector.empty() && vector.capacity() < MiB);
}

void a_vector_with_a_maximum_stays_in_place() {
  struct Point {
    explicit Point(float all) : x(all), y(all), z(all) {}
    float x, y, z;
  };
  const auto pool = make_pool();
  auto vector = device_vector<Point>::with_max_size(MiB, stream, pool);
  vector.push_back(Point(2));
  const Point* address = vector.data();
  vector.reserve(MiB);
  EXPECT(vector.data() == address && vector.size() == 1 && vector.element(0).z == 2);
  EXPECT_THROWS(vmpool::error, vector.resize(MiB + 1));
  EXPECT_THROWS(vmpool::error, device_vector<Point>::with_max_size(0, stream, pool));
}

void a_moved_vector_is_empty_and_can_be_assigned() {
  const auto pool = make_pool();
  device_vector<int> first(10, stream, pool), second(20, stream, pool);
  std::swap(first, second);
  EXPECT(first.size() == 20 && second.size() == 10);
  first = std::move(second);
  EXPECT(second.empty() && second.capacity() == 0 && pool.stats().live_blocks == 1);
  second.clear();
  EXPECT_THROWS(vmpool::error, second.resize(1));
  second = std::move(first);
  EXPECT(second.size() == 10);
}

void a_vector_of_bools_reaches_the_host() {
  device_vector<bool> flags(0, stream, make_pool());
  for (const bool flag : {true, false, true}) flags.push_back(flag);
  EXPECT(flags.to_host() == (std::vector{true, false, true}));
}

void failures_throw_and_change_nothing() {
  const auto pool = make_pool();
  device_vector<int> vector(0, stream, pool);
  EXPECT_THROWS(std::out_of_range, vector.pop_back());
  vector.push_back(7);
  EXPECT_THROWS(std::bad_alloc, vector.resize(64 * MiB));
  EXPECT_THROWS(std::bad_alloc, vector.reserve(SIZE_MAX / 2));
  EXPECT_THROWS(std::bad_alloc, device_buffer<int>(SIZE_MAX / 2, stream, pool));
  EXPECT_THROWS(std::bad_alloc, device_buffer<>(SIZE_MAX, stream, pool));
  EXPECT_THROWS(std::bad_alloc, device_vector<char>(SIZE_MAX, stream, pool));
  EXPECT_THROWS(std::bad_alloc, device_vector<int>(64 * MiB, stream, pool));
  EXPECT_THROWS(std::out_of_range, vector.element(1));
  EXPECT_THROWS(std::out_of_range, vector.set_element(1, 0));
  EXPECT_THROWS(vmpool::error, vector.append(nullptr, 1));
  EXPECT(vector.to_host() == std::vector{7} && pool.stats().live_blocks == 1);

  std::string message;
  try {
    device_buffer<>(65 * MiB, stream, pool);
  } catch (const std::bad_alloc& failure) {
    message = failure.what();
  }
  EXPECT(message.find("65") != std::string::npos);
}

// This card's memory is the CPU's, so a standard container can use it.
void the_allocator_is_a_standard_one() {
  const auto pool = make_pool();
  const vmpool::thrust_allocator allocator(stream, pool);
  {
    const std::vector<int, vmpool::thrust_allocator<int>> numbers(1000, 7, allocator);
    EXPECT(numbers.get_allocator() == allocator && pool.stats().live_bytes == 4000);
  }
  EXPECT(pool.stats().live_bytes == 0 &&
         allocator != vmpool::thrust_allocator(stream, make_pool()));
  EXPECT_THROWS(std::bad_alloc, allocator.allocate(65 * MiB));
}

int main() {
  the_macros_have_the_crates_version();
  copies_are_one_pool_and_memory_outlives_them();
  a_buffer_is_freed_once_by_its_last_owner();
  a_buffer_has_its_types_alignment();
  a_vector_keeps_its_elements_as_it_grows();
  a_vector_with_a_maximum_stays_in_place();
  a_moved_vector_is_empty_and_can_be_assigned();
  a_vector_of_bools_reaches_the_host();
  failures_throw_and_change_nothing();
  the_allocator_is_a_standard_one();
}
