// vmpool: a GPU memory pool on CUDA's virtual memory calls.
//
// Any thread may call any function. A stream is a cudaStream_t or CUstream, and NULL is the
// default stream that the program was built for: the legacy one, or each thread's own under
// `--default-stream per-thread`. A call that fails says why in vmpool_last_error().
//
// Generated from capi/src by `UPDATE_HEADER=1 cargo test -p vmpool-capi`.

#ifndef VMPOOL_H
#define VMPOOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The release that this header is from.
#define VMPOOL_VERSION_MAJOR 0
#define VMPOOL_VERSION_MINOR 2
#define VMPOOL_VERSION_PATCH 0
#define VMPOOL_VERSION_STRING "0.2.0"

// The outcome of a call. Later versions may add values.
enum vmpool_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Success.
  VMPOOL_OK = 0,
  // An argument or a setting makes no sense.
  VMPOOL_INVALID_ARGUMENT = 1,
  // The limit, the card or the address space is exhausted. The pool is still usable.
  VMPOOL_OUT_OF_MEMORY = 2,
  // The pointer is not the start of a live block.
  VMPOOL_UNKNOWN_POINTER = 3,
  // There is no usable driver or card.
  VMPOOL_NO_DRIVER = 4,
  // A graph capture stands in the way.
  VMPOOL_CAPTURING = 5,
  // This process was forked from one that had opened a pool.
  VMPOOL_FORKED = 6,
  // Anything else, such as a failed driver call or a trace that cannot be written.
  VMPOOL_FAILED = 7,
  // The pool or a tag is asleep: see `vmpool_wake`.
  VMPOOL_ASLEEP = 8,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum vmpool_status vmpool_status;
#else
typedef int32_t vmpool_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// While it is open, one stream allocates from a graph memory.
typedef struct vmpool_capture_scope vmpool_capture_scope;

// Part of a pool that stays mapped and reserved, even when freed, so that graphs can replay on it.
typedef struct vmpool_graph_memory vmpool_graph_memory;

// Keeps another process's block mapped in this one.
typedef struct vmpool_import_handle vmpool_import_handle;

// A pool of one device's memory.
typedef struct vmpool_pool vmpool_pool;

// Bytes that grow by mapping more memory after them. In the statistics it is one block, of its
// capacity, but no call on blocks takes its address.
typedef struct vmpool_vector vmpool_vector;

// A pool's settings. Zero is the default for every field but `struct_size`.
typedef struct {
  // `sizeof(vmpool_options)`, by which later versions know which fields the caller has.
  size_t struct_size;
  // The CUDA device's number.
  uint32_t device;
  // Leave the device alone until it is first needed. Bad settings are reported only then.
  bool lazy;
  // The most memory that the pool may hold.
  size_t limit_bytes;
  // Memory to leave free on the card.
  size_t headroom_bytes;
  // The largest piece of physical memory to ask the driver for.
  size_t max_chunk_bytes;
  // Use no GPU, but host memory that acts as a card of this size.
  size_t host_card_bytes;
  // A file in which to record every allocation and free.
  const char *trace_path;
  // Keep large chunks, and compact when a request would otherwise fail. This saves the driver
  // calls that break chunks into granules ahead of need.
  //
  // Compaction waits for the whole context and then unmaps live addresses for a moment. So
  // during any allocation, no other thread, device or process may queue or run work on the
  // pool's memory, and none of it may be registered with NCCL or a network card. It cannot run
  // during a graph capture.
  bool compact;
  // The most host memory that may make up for what the card, or the limit, lacks. A request takes
  // some only if it would otherwise fail, and kernels reach that part of the block far more slowly.
  size_t overflow_bytes;
  // Unless zero, load the kernel for large copies even if other code has started the context. That
  // waits for running kernels, so none may be waiting for the host when the device is first needed.
  size_t copy_kernel;
  // Unless zero, this user can see the pool with `vmpool top` once it has opened its device, and act
  // on it with `vmpool trim` and `vmpool limit`.
  size_t remote_control;
  // Unless zero, the pool gives its idle cache to this user's other pools that share, when they find
  // the card full, and gets theirs in turn. It includes `remote_control`.
  size_t share;
} vmpool_options;

// Names an exported block. Send it to the importer by any means. Equal bytes mean the same block.
typedef struct {
  // They hold no pointer and no descriptor.
  uint8_t bytes[64];
} vmpool_ticket;

// What a pool holds and has handed out.
typedef struct {
  // `sizeof(vmpool_stats)`, set by the caller.
  size_t struct_size;
  // Asked for and not yet freed.
  size_t live_bytes;
  // The most that `live_bytes` has been. If threads' calls overlap, it is an estimate of at most
  // the sum of each thread's own peak.
  size_t peak_live_bytes;
  // Taken from the driver, cached memory included.
  size_t held_bytes;
  // The most that `held_bytes` has been.
  size_t peak_held_bytes;
  // Allocations not yet freed.
  size_t live_blocks;
  // The pool's limit, or zero if it has none.
  size_t limit_bytes;
  // Freed, but of use to no stream until the GPU has caught up.
  size_t waiting_bytes;
  // Free, but beside something live, so that a trim cannot give it back.
  size_t stranded_bytes;
  // All that the pool has ever taken from the driver.
  uint64_t created_bytes;
  // Host memory that stands in for the card's. It is not part of `held_bytes`.
  size_t overflow_bytes;
  // The most that `overflow_bytes` has been.
  size_t peak_overflow_bytes;
  // What the pool or its tags have given back to sleep, and would take to wake.
  size_t asleep_bytes;
} vmpool_stats;

// Where one tag's memory is.
typedef struct {
  // `sizeof(vmpool_tag_stats)`, set by the caller.
  size_t struct_size;
  // 1 if the tag must be woken before it is used, and otherwise 0.
  size_t is_asleep;
  // Asked for under it and not yet freed, asleep or not.
  size_t live_bytes;
  // What waking it would take from the card.
  size_t asleep_bytes;
  // The host memory that keeps its contents, or is kept for its next sleep.
  size_t backup_bytes;
} vmpool_tag_stats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Allocates `size` bytes, aligned to 256, for work queued on `stream` from now on, and stores
// their address in `*block`. A size of zero, or a failure, stores NULL.
//
// # Safety
// `stream` must stay valid until the block is freed.
vmpool_status vmpool_alloc(const vmpool_pool *pool, size_t size, void *stream, void **block);

// As `vmpool_alloc`, at a multiple of `alignment`, which is a power of two. Up to 512 that is just
// as fast.
//
// # Safety
// `stream` must stay valid until the block is freed.
vmpool_status vmpool_alloc_aligned(const vmpool_pool *pool,
                                   size_t size,
                                   size_t alignment,
                                   void *stream,
                                   void **block);

// As `vmpool_alloc`, but never waits for the GPU: where that would wait, this fails with
// `VMPOOL_OUT_OF_MEMORY`.
//
// # Safety
// `stream` must stay valid until the block is freed.
vmpool_status vmpool_try_alloc(const vmpool_pool *pool, size_t size, void *stream, void **block);

// As `vmpool_alloc`, in a driver allocation of its own: for `vmpool_export`, or to register the
// block with a network card. Compaction and sleep leave it alone. It always costs driver calls, and
// whole granules.
//
// # Safety
// `stream` must stay valid until the block is freed.
vmpool_status vmpool_alloc_dedicated(const vmpool_pool *pool,
                                     size_t size,
                                     void *stream,
                                     void **block);

// As `vmpool_alloc_aligned`, on the terms of `cudaMallocAsync`: `stream` may be destroyed while the
// block lives. Free the block with `vmpool_free_async`, and do not export it.
//
// On a default stream or a retained one, it is as fast as `vmpool_alloc`. On any other, the free
// records an event, and this call may record one unless it finds a cached block.
//
// # Safety
// `stream` must be NULL or a stream. If it is retained, or has a capture scope, it must stay valid
// until the block is freed.
vmpool_status vmpool_alloc_async(const vmpool_pool *pool,
                                 size_t size,
                                 size_t alignment,
                                 void *stream,
                                 void **block);

// Frees a block of any pool, after the work queued so far on the stream it was allocated on.
// NULL is ignored, and so is every block in a forked child.
vmpool_status vmpool_free(void *block);

// As `vmpool_free`, on the terms of `cudaFreeAsync`: the memory is not reused before the work queued
// so far on `stream`, which may be any of the pool's device. The caller has ordered all other work
// on the block before that, or has recorded its streams. After a failure the block is still live.
//
// # Safety
// `stream` must be NULL or a stream. It may be destroyed as soon as this returns.
vmpool_status vmpool_free_async(void *block,
                                void *stream);

// Notes that `stream`, of the same device, uses the block too: once freed, it is not reused before
// the work that was queued on `stream` by then. Ordering the two streams' work is still up to the
// caller. A NULL block is ignored.
//
// # Safety
// `stream` must stay valid until the block is freed.
vmpool_status vmpool_record_use(void *block, void *stream);

// Stores in `*size` the size that the block was allocated with.
vmpool_status vmpool_block_size(void *block, size_t *size);

// Queues a copy of `size` bytes on `stream` with the pool's kernel, which is faster than
// `cudaMemcpyAsync` over memory of many small chunks, and returns true. It never waits, and may be
// captured. The memory need not be the pool's, and its use on `stream` is not noted.
//
// It returns false, with nothing queued, for a copy that is better left to `cudaMemcpyAsync`: one
// that is short, whose addresses differ modulo 16, or whose memory or stream is not of the pool's
// device and context. So it does if `pool` is NULL, not yet open, or without the kernel.
//
// # Safety
// `stream` must be NULL or a stream, and work on it must be allowed to use both ranges.
bool vmpool_try_copy(const vmpool_pool *pool,
                     void *to,
                     const void *from,
                     size_t size,
                     void *stream);

// Makes an empty graph memory and stores it in `*memory`. Streams and graphs may share one.
vmpool_status vmpool_graph_memory_create(const vmpool_pool *pool, vmpool_graph_memory **memory);

// Returns the memory to its pool. No graph that uses it may be running, or run again. Live blocks
// stay valid until they are freed. NULL is ignored.
void vmpool_graph_memory_destroy(vmpool_graph_memory *memory);

// As `vmpool_alloc`, but from `memory` and aligned to 512, with no scope: for a warm-up, or for a
// graph's inputs. While `stream` does have a scope, that comes first.
//
// # Safety
// `stream` must stay valid until the block is freed and `memory` is destroyed.
vmpool_status vmpool_graph_memory_alloc(const vmpool_graph_memory *memory,
                                        size_t size,
                                        void *stream,
                                        void **block);

// Serves `vmpool_alloc` on `stream` from `memory`, so that the stream may capture, and stores the
// handle that ends this in `*scope`. `memory` also takes over the stream's older blocks that are
// freed meanwhile. A stream has one scope at a time.
//
// It may be opened during the capture. If other threads use the pool, open it before, on the
// thread that captures: the pool then records no event on the stream for those threads.
//
// # Safety
// `stream` must stay valid until the scope is closed and `memory` is destroyed.
vmpool_status vmpool_capture_scope_open(const vmpool_graph_memory *memory,
                                        void *stream,
                                        vmpool_capture_scope **scope);

// Ends the scope, from any thread. Its blocks stay in the graph memory. NULL is ignored.
void vmpool_capture_scope_close(vmpool_capture_scope *scope);

// Makes a pool and stores it in `*pool`. With NULL for `options`, every setting is the default.
//
// # Safety
// `options` must be NULL or point to `struct_size` readable bytes. Its `trace_path` must be NULL
// or a C string. If its `compact` is set, the program must keep to that field's terms.
vmpool_status vmpool_create(const vmpool_options *options, vmpool_pool **pool);

// Releases the handle and its retained streams. Live blocks stay valid until they are freed.
// NULL is ignored.
void vmpool_destroy(vmpool_pool *pool);

// Promises that `stream` stays valid even with no block on it, which saves an event record each
// time that its last block is freed. Retaining it again changes nothing. The NULL stream needs no
// such call.
//
// # Safety
// `stream` must stay valid until `vmpool_release_stream` or `vmpool_destroy`.
vmpool_status vmpool_retain_stream(const vmpool_pool *pool, void *stream);

// Undoes `vmpool_retain_stream`, if it was called. The stream may be destroyed once the blocks
// that were allocated or used on it are freed, and each graph memory that has served it is
// destroyed.
vmpool_status vmpool_release_stream(const vmpool_pool *pool, void *stream);

// Gives cached memory back to the driver. It waits for the work queued before its frees.
vmpool_status vmpool_trim(const vmpool_pool *pool);

// Changes the most that the pool may hold, up to the limit that it was made with. Zero restores
// that. If it holds more, it trims. Live blocks are left alone.
vmpool_status vmpool_set_limit(const vmpool_pool *pool, size_t bytes);

// Fails if a line of the pool's trace could not be written. Each is written at once.
vmpool_status vmpool_flush_trace(const vmpool_pool *pool);

// Lets kernels on `device` use all of the pool's memory, now and later.
vmpool_status vmpool_allow_peer(const vmpool_pool *pool, uint32_t device);

// Stores in `*ticket` what other processes of this user need to import the block, until it is
// freed. Nothing moves, and asking again gives the same ticket. A failure stores zeros.
//
// `vmpool_free` does not wait for importers, but the memory is not reused until all are done.
//
// An importer maps whole chunks, and must reach nothing else in them. So this fails with
// `VMPOOL_INVALID_ARGUMENT` unless the block has its chunks to itself, as one from
// `vmpool_alloc_dedicated` always does. What follows the block in its chunk is filled with zeros.
vmpool_status vmpool_export(void *block, vmpool_ticket *ticket);

// As `vmpool_export`, for a block that may share its first and last chunk. The importer's kernels
// can read and overwrite all else in those chunks: other blocks, and what free memory once held.
vmpool_status vmpool_export_with_neighbours(void *block, vmpool_ticket *ticket);

// Maps the ticket's block for `pool`'s device. Stores the handle that ends this in `*import`, the
// block's address here in `*address` and, unless `size` is NULL, its size in `*size`. A failure
// stores NULL and 0. The memory stays valid even if the exporter frees it or dies, and is no block
// of `pool`: it is not counted, and no call takes its address.
//
// # Safety
// The caller orders the work of all processes on the block.
vmpool_status vmpool_import(const vmpool_pool *pool,
                            const vmpool_ticket *ticket,
                            vmpool_import_handle **import,
                            void **address,
                            size_t *size);

// Waits for all work on the pool's device, unmaps the block, and waits until its exporter has taken
// note. It may come after `vmpool_destroy`. NULL is ignored.
//
// While a stream that the pool knows is in a capture or a scope, all that is left to the end of
// the scope, or else to the next close or `vmpool_trim`. The wait ruins a capture on any other
// stream of the device.
void vmpool_import_close(vmpool_import_handle *import);

// Waits for all work on the device, and gives all of the pool's memory back to the card. Blocks
// and vectors keep their addresses. With `keep_contents` their bytes are kept in host memory, and
// otherwise they are unspecified after waking. Every tag sleeps too. A pool that is asleep
// stays as it is.
//
// Until `vmpool_wake`, blocks can be freed, and allocations fail with `VMPOOL_ASLEEP`. It fails
// while an importer has a block. Dedicated blocks stay on the card, with their contents.
//
// # Safety
// No stream of the device may be in a capture. From this call until the pool wakes, nothing may
// queue or run work on its memory. A registration of any but a dedicated block, as with NCCL or a
// network card, keeps the old memory and must not be used afterwards.
vmpool_status vmpool_sleep(const vmpool_pool *pool, bool keep_contents);

// Maps memory at the same addresses again, for every tag too. If it cannot have all of that, it
// takes none, fails with `VMPOOL_OUT_OF_MEMORY` and sleeps on.
vmpool_status vmpool_wake(const vmpool_pool *pool);

// Stores in `*asleep` whether the whole pool must be woken before it is used.
vmpool_status vmpool_is_asleep(const vmpool_pool *pool, bool *asleep);

// Fills in `*stats`, whose `struct_size` must be set.
//
// # Safety
// `stats` must be NULL or point to `struct_size` writable bytes.
vmpool_status vmpool_get_stats(const vmpool_pool *pool, vmpool_stats *stats);

// Starts the peaks again from the present figures.
vmpool_status vmpool_reset_peaks(const vmpool_pool *pool);

// Stores in `*text` a table that accounts for all memory in use on the pool's card, and a line for
// each tag. It is for people to read, and valid until this thread's next report.
vmpool_status vmpool_report(const vmpool_pool *pool, const char **text);

// Gives a tag to the blocks and vectors that this thread makes from now on, in any pool or graph
// memory. NULL stands for no tag. A name has from 1 to 64 bytes of UTF-8, and no control character.
//
// # Safety
// `tag` must be NULL or a C string.
vmpool_status vmpool_set_tag(const char *tag);

// This thread's tag, or NULL. The string is never freed, and is the same for equal names.
const char *vmpool_get_tag(void);

// As `vmpool_sleep`, for the memory of one tag, or with NULL for the whole pool. The rest of the pool
// is trimmed, and goes on working. It fails for a name that no thread has set.
//
// With `keep_backup`, the host memory that keeps the contents stays after waking, which makes the
// next sleep faster. A later sleep without it gives that memory back.
//
// # Safety
// `tag` must be NULL or a C string. The terms of `vmpool_sleep` apply to the memory that sleeps.
vmpool_status vmpool_sleep_tag(const vmpool_pool *pool,
                               const char *tag,
                               bool keep_contents,
                               bool keep_backup);

// As `vmpool_wake`, for the memory of one tag, or with NULL for all. If the whole pool is asleep, the
// memory with no tag wakes too.
//
// # Safety
// `tag` must be NULL or a C string.
vmpool_status vmpool_wake_tag(const vmpool_pool *pool,
                              const char *tag);

// Fills in `*stats`, whose `struct_size` must be set.
//
// # Safety
// `tag` must be NULL or a C string, and `stats` must be NULL or point to `struct_size` writable bytes.
vmpool_status vmpool_get_tag_stats(const vmpool_pool *pool,
                                   const char *tag,
                                   vmpool_tag_stats *stats);

// Makes an empty vector for work queued on `stream`, and stores it in `*vector`.
//
// With a `max_size` it can grow that far, and its address never changes: it takes the addresses
// now, and memory as it grows. With zero it has no bound, and may move when its capacity changes.
//
// # Safety
// `stream` must stay valid until the vector is destroyed.
vmpool_status vmpool_vector_create(const vmpool_pool *pool,
                                   size_t max_size,
                                   void *stream,
                                   vmpool_vector **vector);

// Frees the vector, after the work queued so far on its stream. It may come after
// `vmpool_destroy`. NULL is ignored.
void vmpool_vector_destroy(vmpool_vector *vector);

// Stores the vector's address, size and capacity, each unless its pointer is NULL. The address is
// aligned to 256, and may be NULL while the capacity is zero. A failure stores NULL and zeros.
vmpool_status vmpool_vector_get(const vmpool_vector *vector,
                                void **address,
                                size_t *size,
                                size_t *capacity);

// Sets the size, and grows with a little to spare if it must. Bytes within both the old size and
// the new are kept, and the rest are unspecified. A failure changes nothing.
vmpool_status vmpool_vector_resize(const vmpool_vector *vector, size_t size);

// Makes the capacity at least `capacity`, and leaves the size. A failure changes nothing.
vmpool_status vmpool_vector_reserve(const vmpool_vector *vector, size_t capacity);

// Gives the pool as much of the capacity past the size as it can. It does nothing while the vector's
// stream captures, and fails while another stream that has used it does.
vmpool_status vmpool_vector_shrink_to_fit(const vmpool_vector *vector);

// Queues a copy of `size` bytes of host memory to `offset` in the vector, on its stream. They must
// fit within its size. The host memory may be changed as soon as this returns.
//
// # Safety
// `from` must point to `size` readable bytes.
vmpool_status vmpool_vector_write(const vmpool_vector *vector,
                                  size_t offset,
                                  const void *from,
                                  size_t size);

// Copies `size` bytes at `offset` in the vector to host memory, and waits for that. The copy comes
// after the work queued so far on the vector's stream, and on the others that have used it.
//
// # Safety
// `to` must point to `size` writable bytes.
vmpool_status vmpool_vector_read(const vmpool_vector *vector, size_t offset, void *to, size_t size);

// As `vmpool_record_use`, for a vector. Call it again whenever the vector's address has changed.
//
// # Safety
// `stream` must stay valid until the vector is destroyed.
vmpool_status vmpool_vector_record_use(const vmpool_vector *vector, void *stream);

// As `vmpool_vector_record_use`, and makes `stream` wait for the work queued so far on the vector's
// stream and on the others that have used it. The host does not wait.
//
// Call it again after the capacity has grown: earlier work on the vector's stream may still be
// using the new memory. A `stream` in a capture can wait only for streams of the same capture,
// and one in none joins the capture of the vector's stream.
//
// # Safety
// `stream` must stay valid until the vector is destroyed, even if the wait fails.
vmpool_status vmpool_vector_use_on(const vmpool_vector *vector, void *stream);

// Why this thread's last failed call failed, or "" if none has. The text is valid until the
// thread's next failure.
const char *vmpool_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* VMPOOL_H */

// Under `--default-stream per-thread`, each call that takes a stream turns NULL into
// cudaStreamPerThread. A call through a function pointer must pass that itself.
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) && !defined(vmpool_alloc)
static inline void *vmpool_named_stream(void *stream) { return stream ? stream : (void *)2; }
#define vmpool_alloc(pool, size, stream, block) \
  vmpool_alloc(pool, size, vmpool_named_stream(stream), block)
#define vmpool_alloc_aligned(pool, size, alignment, stream, block) \
  vmpool_alloc_aligned(pool, size, alignment, vmpool_named_stream(stream), block)
#define vmpool_alloc_async(pool, size, alignment, stream, block) \
  vmpool_alloc_async(pool, size, alignment, vmpool_named_stream(stream), block)
#define vmpool_free_async(block, stream) vmpool_free_async(block, vmpool_named_stream(stream))
#define vmpool_try_alloc(pool, size, stream, block) \
  vmpool_try_alloc(pool, size, vmpool_named_stream(stream), block)
#define vmpool_alloc_dedicated(pool, size, stream, block) \
  vmpool_alloc_dedicated(pool, size, vmpool_named_stream(stream), block)
#define vmpool_try_copy(pool, to, from, size, stream) \
  vmpool_try_copy(pool, to, from, size, vmpool_named_stream(stream))
#define vmpool_record_use(block, stream) vmpool_record_use(block, vmpool_named_stream(stream))
#define vmpool_capture_scope_open(memory, stream, scope) \
  vmpool_capture_scope_open(memory, vmpool_named_stream(stream), scope)
#define vmpool_graph_memory_alloc(memory, size, stream, block) \
  vmpool_graph_memory_alloc(memory, size, vmpool_named_stream(stream), block)
#define vmpool_vector_create(pool, max_size, stream, vector) \
  vmpool_vector_create(pool, max_size, vmpool_named_stream(stream), vector)
#define vmpool_vector_record_use(vector, stream) \
  vmpool_vector_record_use(vector, vmpool_named_stream(stream))
#define vmpool_vector_use_on(vector, stream) \
  vmpool_vector_use_on(vector, vmpool_named_stream(stream))
#define vmpool_retain_stream(pool, stream) vmpool_retain_stream(pool, vmpool_named_stream(stream))
#define vmpool_release_stream(pool, stream) vmpool_release_stream(pool, vmpool_named_stream(stream))
#endif
