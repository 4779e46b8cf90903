// vmpool for C++17: a pool, buffers, a vector that grows without copying, an allocator for Thrust,
// and a memory resource for CCCL and RMM. docs/cpp.md shows each in use.
//
// It needs no CUDA header. The memory resource is there if CCCL 3.1 or later is.

#ifndef VMPOOL_HPP
#define VMPOOL_HPP

#if __cplusplus < 201703L
#error "vmpool.hpp needs C++17 or later. vmpool.h has the C interface."
#endif

#include <cstddef>
#include <cstdio>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "vmpool.h"

#if __has_include(<cuda/version>) && __has_include(<cuda_runtime_api.h>)
#include <cuda/version>
#if defined(CCCL_VERSION) && CCCL_VERSION >= 3001000
#include <cuda_runtime_api.h>

#include <cuda/memory_resource>
#include <cuda/stream>
#define VMPOOL_HAS_MEMORY_RESOURCE 1
#endif
#endif

struct CUstream_st;

namespace vmpool {

// Any failure of the library but a lack of memory.
class error : public std::runtime_error {
 public:
  error(vmpool_status status, const char* message) : std::runtime_error(message), status_(status) {}

  vmpool_status status() const noexcept { return status_; }

 private:
  vmpool_status status_;
};

// The limit, the card or the address space is exhausted. The pool is still usable.
class out_of_memory : public std::bad_alloc {
 public:
  explicit out_of_memory(const char* message) : message_(message) {}

  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Unlike a string, it is copied without throwing.
};

namespace detail {

[[noreturn]] inline void raise(vmpool_status status) {
  if (status == VMPOOL_OUT_OF_MEMORY) throw out_of_memory(vmpool_last_error());
  throw error(status, vmpool_last_error());
}

}  // namespace detail

// Throws unless a call of the C interface has succeeded.
inline void check(vmpool_status status) {
  if (status != VMPOOL_OK) detail::raise(status);
}

// A cudaStream_t or CUstream, or anything whose `get()` gives one, such as a cuda::stream_ref.
// It owns nothing. A null one is the default stream.
class stream_ref {
 public:
  constexpr stream_ref(CUstream_st* stream = nullptr) noexcept : stream_(stream) {}

  template <class Stream,
            std::enable_if_t<std::is_same_v<decltype(std::declval<Stream&>().get()), CUstream_st*>,
                             int> = 0>
  constexpr stream_ref(const Stream& stream) : stream_(stream.get()) {}

  constexpr CUstream_st* get() const noexcept { return stream_; }

 private:
  CUstream_st* stream_;
};

// A handle to a pool of one device's memory. Copies are the same pool, and any thread may use one.
// Buffers and vectors stay valid when the last handle has gone.
class pool {
 public:
  explicit pool(unsigned device = 0) : pool(on_device(device)) {}

  // Start from `vmpool_options options{}`. There is no need to set `struct_size`.
  explicit pool(vmpool_options options) {
    options.struct_size = sizeof options;
    vmpool_pool* handle;
    check(vmpool_create(&options, &handle));
    handle_.reset(handle, vmpool_destroy);
  }

  // A move copies too, so that no handle is ever empty.
  pool(const pool&) = default;
  pool& operator=(const pool&) = default;

  vmpool_stats stats() const {
    vmpool_stats stats{};
    stats.struct_size = sizeof stats;
    check(vmpool_get_stats(get(), &stats));
    return stats;
  }

  // A table, for people to read, that accounts for all memory in use on the card.
  std::string report() const {
    const char* text;
    check(vmpool_report(get(), &text));
    return text;
  }

  // Gives cached memory back to the driver. It waits for the work queued before its frees.
  void trim() const { check(vmpool_trim(get())); }

  // The handle for the C interface. Do not destroy it.
  vmpool_pool* get() const noexcept { return handle_.get(); }

  friend bool operator==(const pool& a, const pool& b) noexcept { return a.get() == b.get(); }
  friend bool operator!=(const pool& a, const pool& b) noexcept { return !(a == b); }

 private:
  static vmpool_options on_device(unsigned device) {
    vmpool_options options{};
    options.device = device;
    return options;
  }

  std::shared_ptr<vmpool_pool> handle_;
};

// A promise that a stream outlives this object, and the memory allocated on it meanwhile. The pool
// then has no need to record events in case the stream is destroyed. Make one for each stream: the
// first to end ends the promise.
class retained_stream {
 public:
  [[nodiscard]] retained_stream(stream_ref stream, const pool& from)
      : stream_(stream), pool_(from) {
    check(vmpool_retain_stream(pool_.get(), get()));
  }

  retained_stream(const retained_stream&) = delete;
  retained_stream& operator=(const retained_stream&) = delete;

  ~retained_stream() { vmpool_release_stream(pool_.get(), get()); }

  CUstream_st* get() const noexcept { return stream_.get(); }

 private:
  stream_ref stream_;
  pool pool_;
};

namespace detail {

// Of every block and vector.
inline constexpr std::size_t alignment = 256;

// The C interface takes an absurd size for a bad argument, but C++ expects a `std::bad_alloc`.
template <class T>
std::size_t bytes_of(std::size_t count) {
  constexpr std::size_t most_bytes = std::size_t{1} << 46;
  if (count > most_bytes / sizeof(T)) throw out_of_memory("out of memory: asked for over 64 TiB");
  return count * sizeof(T);
}

template <class T>
T* allocate(std::size_t count, stream_ref stream, const pool& from) {
  void* block;
  check(vmpool_alloc_aligned(from.get(), bytes_of<T>(count), alignof(T), stream.get(), &block));
  return static_cast<T*>(block);
}

// A free cannot throw, so all that it can do about a failure is to tell of it.
inline void check_free(vmpool_status status) noexcept {
  if (status != VMPOOL_OK) std::fprintf(stderr, "vmpool: cannot free: %s\n", vmpool_last_error());
}

// What a buffer and a vector have in common: elements on the card, and the stream that they are
// for.
template <class T>
class elements {
  static_assert(std::is_trivially_copyable_v<T>, "no constructor or destructor runs on the card");

 public:
  using value_type = T;
  using size_type = std::size_t;
  using pointer = T*;
  using const_pointer = const T*;
  // These point to the card's memory, so a Thrust algorithm needs a policy such as cuda::par.
  using iterator = T*;
  using const_iterator = const T*;

  T* data() noexcept { return data_; }
  const T* data() const noexcept { return data_; }
  T* begin() noexcept { return data_; }
  const T* begin() const noexcept { return data_; }
  const T* cbegin() const noexcept { return data_; }
  T* end() noexcept { return data_ + size_; }
  const T* end() const noexcept { return data_ + size_; }
  const T* cend() const noexcept { return data_ + size_; }
  size_type size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  CUstream_st* stream() const noexcept { return stream_; }

 protected:
  explicit elements(stream_ref stream) noexcept : stream_(stream.get()) {}
  elements(elements&& other) noexcept { *this = std::move(other); }
  ~elements() = default;

  elements& operator=(elements&& other) noexcept {
    data_ = std::exchange(other.data_, nullptr);
    size_ = std::exchange(other.size_, 0);
    stream_ = other.stream_;
    return *this;
  }

  T* data_ = nullptr;
  size_type size_ = 0;
  CUstream_st* stream_ = nullptr;
};

}  // namespace detail

// A fixed number of uninitialized elements, for work on a stream that must outlive them. The
// destructor does not wait: the memory is reused only after the work queued on that stream by then.
template <class T = std::byte>
class device_buffer : public detail::elements<T> {
 public:
  device_buffer() noexcept : detail::elements<T>(nullptr) {}

  device_buffer(std::size_t size, stream_ref stream, const pool& from)
      : detail::elements<T>(stream) {
    this->data_ = detail::allocate<T>(size, stream, from);
    this->size_ = size;
    block_.reset(this->data_);
  }

  // Keeps the memory from reuse until `other` has finished with it too. That stream must outlive
  // the buffer, and ordering the two streams' work is up to the caller.
  void record_use(stream_ref other) const { check(vmpool_record_use(block_.get(), other.get())); }

 private:
  struct deleter {
    void operator()(void* block) const noexcept { detail::check_free(vmpool_free(block)); }
  };

  std::unique_ptr<void, deleter> block_;
};

// Elements that grow by mapping more memory after them, for work on a stream that must outlive
// them. New ones are uninitialized. A change of capacity may change their address, unless the
// vector was made by `with_max_size`. A call that throws leaves the elements as they were. A
// vector that was moved from is empty, and cannot grow until it is assigned.
template <class T>
class device_vector : public detail::elements<T> {
  static_assert(alignof(T) <= detail::alignment, "a vector is aligned to 256 bytes");

 public:
  device_vector(std::size_t size, stream_ref stream, const pool& from)
      : device_vector(stream, from, 0) {
    resize(size);
  }

  // An empty vector that can grow to `max_size` elements, and whose address never changes. It takes
  // addresses for all of them now, and memory as it grows.
  static device_vector with_max_size(std::size_t max_size, stream_ref stream, const pool& from) {
    if (max_size == 0) throw error(VMPOOL_INVALID_ARGUMENT, "a vector's maximum size cannot be 0");
    return device_vector(stream, from, detail::bytes_of<T>(max_size));
  }

  std::size_t capacity() const noexcept {
    std::size_t bytes = 0;
    if (handle_) vmpool_vector_get(get(), nullptr, nullptr, &bytes);
    return bytes / sizeof(T);
  }

  void resize(std::size_t size) { update(vmpool_vector_resize(get(), detail::bytes_of<T>(size))); }
  void reserve(std::size_t capacity) {
    update(vmpool_vector_reserve(get(), detail::bytes_of<T>(capacity)));
  }
  void shrink_to_fit() { update(vmpool_vector_shrink_to_fit(get())); }
  void clear() {
    if (handle_) resize(0);
  }

  // Queues a copy of `count` elements of host memory, which may be changed as soon as this returns.
  void append(const T* values, std::size_t count) {
    const std::size_t size = this->size_, bytes = detail::bytes_of<T>(count);
    resize(size + count);
    const vmpool_status status = vmpool_vector_write(get(), size * sizeof(T), values, bytes);
    if (status != VMPOOL_OK) resize(size);
    check(status);
  }

  void push_back(const T& value) { append(std::addressof(value), 1); }
  void pop_back() { resize(checked(this->size_ - 1)); }

  void set_element(std::size_t index, const T& value) {
    check(vmpool_vector_write(get(), checked(index) * sizeof(T), std::addressof(value), sizeof(T)));
  }

  // These two wait for the work on the vector.
  T element(std::size_t index) const {
    alignas(T) std::byte value[sizeof(T)];
    check(vmpool_vector_read(get(), checked(index) * sizeof(T), value, sizeof(T)));
    return *std::launder(reinterpret_cast<T*>(value));
  }

  std::vector<T> to_host() const {
    // A `std::vector<bool>` packs its elements, so those are read as bytes.
    std::vector<std::conditional_t<std::is_same_v<T, bool>, char, T>> values(this->size_);
    if (!values.empty())
      check(vmpool_vector_read(get(), 0, values.data(), values.size() * sizeof(T)));
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }

  // Makes `other` wait for the work on the vector so far, and keeps the memory from reuse until
  // that stream has finished with it. Call it again after the capacity has changed. That stream
  // must outlive the vector.
  void use_on(stream_ref other) const { check(vmpool_vector_use_on(get(), other.get())); }

 private:
  struct deleter {
    void operator()(vmpool_vector* vector) const noexcept { vmpool_vector_destroy(vector); }
  };

  device_vector(stream_ref stream, const pool& from, std::size_t max_bytes)
      : detail::elements<T>(stream) {
    vmpool_vector* handle;
    const vmpool_status status = vmpool_vector_create(from.get(), max_bytes, stream.get(), &handle);
    handle_.reset(handle);
    update(status);
  }

  vmpool_vector* get() const noexcept { return handle_.get(); }

  // Takes the outcome of a call that may have moved or resized the elements.
  void update(vmpool_status status) {
    check(status);
    void* address;
    std::size_t bytes;
    check(vmpool_vector_get(get(), &address, &bytes, nullptr));
    this->data_ = static_cast<T*>(address);
    this->size_ = bytes / sizeof(T);
  }

  std::size_t checked(std::size_t index) const {
    if (index < this->size_) return index;
    throw std::out_of_range("no such element in a device_vector of " + std::to_string(this->size_));
  }

  std::unique_ptr<vmpool_vector, deleter> handle_;
};

// An allocator for the temporary memory of Thrust's algorithms. Thrust does not pass it the stream,
// so give both the same one: `thrust::cuda::par(vmpool::thrust_allocator(stream,
// pool)).on(stream)`.
template <class T = char>
class thrust_allocator {
 public:
  using value_type = T;

  thrust_allocator(stream_ref stream, const pool& from) noexcept : stream_(stream), pool_(from) {}

  // If these were defaulted, nvcc would compile them for the device in some algorithms, and warn.
  thrust_allocator(const thrust_allocator& other) noexcept
      : stream_(other.stream_), pool_(other.pool_) {}
  ~thrust_allocator() {}
  thrust_allocator& operator=(const thrust_allocator&) = default;

  template <class U>
  thrust_allocator(const thrust_allocator<U>& other) noexcept
      : stream_(other.stream_), pool_(other.pool_) {}

  [[nodiscard]] T* allocate(std::size_t count) const {
    return detail::allocate<T>(count, stream_, pool_);
  }
  void deallocate(T* block, std::size_t) const noexcept { detail::check_free(vmpool_free(block)); }

  template <class U>
  bool operator==(const thrust_allocator<U>& other) const noexcept {
    return pool_ == other.pool_ && stream_.get() == other.stream_.get();
  }

  template <class U>
  bool operator!=(const thrust_allocator<U>& other) const noexcept {
    return !(*this == other);
  }

 private:
  template <class>
  friend class thrust_allocator;

  stream_ref stream_;
  pool pool_;
};

#ifdef VMPOOL_HAS_MEMORY_RESOURCE

// A pool as a `cuda::mr::resource`, which is also what RMM takes. Copies are the same resource.
//
// A block may be freed on any stream of the device, and its own may be gone by then. That costs an
// event in each free, except on a default stream or a `retained_stream`.
class memory_resource {
 public:
#if CCCL_VERSION >= 3002000
  using default_queries = ::cuda::mr::properties_list<::cuda::mr::device_accessible>;
#endif

  explicit memory_resource(const pool& from) noexcept : pool_(from) {}

  // If these were defaulted, nvcc would compile them for the device in an `any_resource`, and warn.
  memory_resource(const memory_resource& other) noexcept : pool_(other.pool_) {}
  ~memory_resource() {}
  memory_resource& operator=(const memory_resource&) = default;

  [[nodiscard]] void* allocate(::cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = detail::alignment) const {
    void* block;
    check(vmpool_alloc_async(pool_.get(), detail::bytes_of<std::byte>(bytes), alignment,
                             stream.get(), &block));
    return block;
  }

  void deallocate(::cuda::stream_ref stream, void* block, std::size_t,
                  std::size_t = detail::alignment) const noexcept {
    detail::check_free(vmpool_free_async(block, stream.get()));
  }

  // Any stream may use this memory at once, since it waits for the default stream.
  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = detail::alignment) const {
    void* block = allocate(default_stream(), bytes, alignment);
    const cudaError_t outcome = cudaStreamSynchronize(default_stream().get());
    if (outcome == cudaSuccess) return block;
    deallocate_sync(block, bytes, alignment);
    throw error(VMPOOL_FAILED, cudaGetErrorString(outcome));
  }

  // Work on the block must be over, unless it is on the default stream.
  void deallocate_sync(void* block, std::size_t bytes,
                       std::size_t alignment = detail::alignment) const noexcept {
    deallocate(default_stream(), block, bytes, alignment);
  }

  bool operator==(const memory_resource& other) const noexcept { return pool_ == other.pool_; }
  bool operator!=(const memory_resource& other) const noexcept { return pool_ != other.pool_; }

  friend constexpr void get_property(const memory_resource&,
                                     ::cuda::mr::device_accessible) noexcept {}

 private:
  // By its own name, which means the same however the program was built.
  static ::cuda::stream_ref default_stream() noexcept {
    return ::cuda::stream_ref(cudaStreamLegacy);
  }

  pool pool_;
};

static_assert(::cuda::mr::resource_with<memory_resource, ::cuda::mr::device_accessible>);

#endif  // VMPOOL_HAS_MEMORY_RESOURCE

}  // namespace vmpool

#endif  // VMPOOL_HPP
