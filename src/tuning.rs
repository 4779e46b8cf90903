//! The numbers that trade time for memory, or one risk for another, each with its reason.
//!
//! A name that ends in `_SHARE` or `_SLACK` is a divisor: 8 means
//! an eighth. Limits that a format or the hardware sets stay beside the code that they bind.

use std::time::Duration;

use crate::bytes::{GIB, KIB, MIB};

// Chunks

/// The size of most new chunks. A driver call costs the same for any chunk, but a larger chunk is
/// more often in a block's way, and takes longer to split.
pub const USUAL_CHUNK: usize = 32 * MIB;
/// A block that would need more chunks than this gets larger ones.
pub const CHUNKS_IN_A_BLOCK: usize = 32;
/// The largest chunk, unless the builder sets another. Only vectors and huge blocks reach it.
pub const DEFAULT_MAX_CHUNK: usize = 128 * MIB;
/// This much new memory always comes in large chunks, which the driver copies faster.
pub const ALWAYS_LARGE: usize = 2 * GIB;
/// Managed memory doubles as it grows, by at most this many granules at a time.
pub const MANAGED_STEP: usize = 16;

// Growing or stitching

/// The pool may hold this much more than its peak in use, to keep a block in one piece. A stitch
/// maps every chunk of the block, so a little memory saves many driver calls.
pub const GROWTH_SLACK: usize = 64;
/// The same, to keep slabs apart from large blocks. It allows a little more than [`GROWTH_SLACK`],
/// so that large blocks cannot use it all up.
pub const SLAB_SLACK: usize = 56;
/// However small the pool, slabs may make it grow this many times.
pub const MIN_SLAB_GROWTHS: usize = 4;
/// An iteration that repeats may need this many windows before it settles. Fewer do not make the pool grow.
pub const WINDOWS_TO_SETTLE: usize = 32;
/// Blocks that keep landing in the way of a huge one get at most this share of its size as a hole
/// of their own.
pub const ASIDE_SHARE: usize = 8;
/// The pool asks the driver for the card's free memory again after growing by this much, since
/// other processes come and go.
pub const MAX_UNCHECKED_GROWTH: usize = GIB;
/// It asks sooner on a nearly full card: after this share of the room.
pub const UNCHECKED_GROWTH_SHARE: usize = 4;
/// Unmapping windows could give the card back this much in page tables.
pub const PAGE_TABLES: usize = 64 * MIB;

// After a trim

/// The pool may grow this far ahead of its peak, up to the peak before the trim. The holes that this
/// leaves fill up as use rises again, and no window is made for them.
pub const REGROWTH_SLACK: usize = 8;
/// How far a block moves along a free range to avoid splitting a chunk. Further would cut up the
/// long ranges that the largest blocks need.
pub const MAX_SLIDE: usize = 256 * MIB;
/// This many searches for another place take as long as mapping one chunk.
pub const SEARCHES_PER_MAPPING: usize = 32;
/// What it costs to change from coarse chunks to granules, with the splits and the new windows.
pub const MAPPINGS_PER_GRANULE: usize = 3;
/// For that cost a pool counts as this large at least, or a tiny one would change at once.
pub const MIN_GRANULES: usize = 256;

// Searches, which are bounded so that a miss is quick in a pool of any size

/// How many free ranges of one bin the best fit compares.
pub const BIN_SEARCH_DEPTH: usize = 4;
/// How many free ranges any other search tries in vain, unless memory is short.
pub const SEARCH_DEPTH: usize = 128;
/// How many windows are tried for a block.
pub const WINDOW_SEARCH_WINDOWS: usize = 64;
/// How many of the longest free ranges those windows are compared with.
pub const WINDOW_SEARCH_RANGES: usize = 128;
/// How many streams a miss looks at, unless memory is short.
pub const FEW_STREAMS: usize = 64;
/// The same for vectors of each kind.
pub const FEW_VECTORS: usize = 32;
/// How many short free ranges a stream takes over at its first miss. More would take too long.
pub const MAX_SCRAPS: usize = 512;
/// Sizes that never repeat would add placement hints for ever, so all are dropped at this many.
pub const MAX_HINTS: usize = 1 << 16;

// Addresses and windows

/// Each region takes addresses for twice the pool's capacity. Further streams share the first.
pub const MAX_REGIONS: usize = 16;
/// A region takes at most this share of the addresses that the driver would grant, so that other
/// pools find some too.
pub const REGION_SHARE: usize = 8;
/// Vacant addresses for this share of the capacity are a place where the heap grows. Fewer are a
/// hole that a trim has left.
pub const TOP_SHARE: usize = 4;
/// Windows may map each held byte this many times, which bounds the card's page tables.
pub const WINDOW_BYTES_PER_HELD: usize = 4;
/// They may always map this much in all, since a small pool's page tables do not matter.
pub const MIN_WINDOW_BYTES: usize = 32 * GIB;
/// The most of old windows that one request unmaps while the pool has room. It takes about 2 ms.
pub const QUICK_EVICTION: usize = 256 * MIB;
/// A chunk that is split is mapped again in this many of the windows that had it. Any others are
/// left with a gap, which bounds the time of a split.
pub const REMAPPED_WINDOWS: usize = 16;

// Memory between streams

/// A stream no longer competes for memory once the pool has grown by this share without its
/// allocating. Its free memory then goes to the next stream that misses.
pub const IDLE_GROWTH_SHARE: usize = 8;
/// The same for a competitor on the thread that asks. It cannot allocate while that thread serves
/// the others, whose blocks can each be a large part of the pool.
pub const RIVAL_GROWTH_SHARE: usize = 2;
/// The least growth that makes a stream idle. In a small pool a few blocks would otherwise do so.
pub const MIN_IDLE_GROWTH: usize = 32 * MIB;
/// Streams contend once this share of the pool is free but still in use by other streams' work.
pub const CONTENTION_SHARE: usize = 8;
/// While all streams but one have less than this share of the pool between them, sharing would save
/// little, and would cut up the main stream's memory.
pub const SIDE_SHARE: usize = 8;
/// In a pool that holds less than this share of what it could, a fence at every turn of two streams
/// costs more than the memory that it saves.
pub const SMALL_POOL_SHARE: usize = 256;
/// A stream that has needed others' memory this often will go on needing it.
pub const FREQUENT_TAKER: u8 = 64;
/// How many streams may have a local heap at once. A miss has to check them all in.
pub const MAX_LOCAL_HEAPS: usize = 256;

// Small blocks

/// The size of a list's first slab. Later ones double what the list has had.
pub const FIRST_SLAB: usize = 16 * KIB;
/// A size class may keep this much in slabs for each of its lists before a miss drains them.
pub const CLASS_ALLOWANCE: usize = 8 * MIB;
/// A miss for a slab drains unused lists if new slabs have come to this share of the pool since one
/// last did. If every miss did, threads would keep draining each other and never warm up.
pub const SWEEP_SHARE: usize = 32;
/// Slabs are not worth draining while the pool can grow, if they are under this share of it.
pub const SLAB_SHARE: usize = 128;
/// Nor if they are under this, about what one thread needs to use every size class.
pub const FEW_SLAB_BYTES: usize = 32 * MIB;
/// In a tiny pool they are worth draining anyway, from this share on.
pub const FEW_SLABS_SHARE: usize = 8;
/// Up to this size, all lists are drained before a vector gets its first granule.
pub const TINY_POOL: usize = 8 * MIB;

// Waiting

/// Even on an idle stream a fence takes some microseconds to pass. Polling a new one this long costs
/// about as much as creating the chunk that its passing would save.
pub const BRIEF_POLL: Duration = Duration::from_micros(50);
/// While there is room, a request polls this long for the fence of a chunk that it would split, and
/// then goes elsewhere. That holds more memory and settles later, whereas polling costs a busy GPU
/// nothing.
pub const SPLIT_TIMEOUT: Duration = Duration::from_millis(2);
/// The same after a trim. Chunks are then split so seldom that the GPU would run out of work.
pub const COARSE_SPLIT_TIMEOUT: Duration = Duration::from_micros(250);
/// A stream whose fence has not passed in this time is not worth polling for, or fencing again.
pub const STUCK_FENCE: Duration = Duration::from_millis(250);
/// How often a thread looks whether others have finished their driver calls.
pub const JOB_POLL: Duration = Duration::from_micros(100);
/// The first and the longest pause of a reservation that waits for memory. A warm free tells nobody,
/// so it has to look, and each look takes the heap's lock and may drain its caches.
pub const RESERVATION_POLLS: (Duration, Duration) =
    (Duration::from_micros(100), Duration::from_millis(10));
/// How often a request starts again because other threads freed or moved memory while it waited.
pub const SHORTAGE_ROUNDS: usize = 16;
/// A request fails after this many callbacks in a row that claim to have helped, and have not.
pub const FRUITLESS_CALLBACKS: usize = 32;
/// The first and the longest pause between tries of a clean-up that a dropped pool has left behind.
/// The end of a capture tells nobody, so it has to look.
pub const RETRY_PAUSES: (Duration, Duration) =
    (Duration::from_millis(1), Duration::from_millis(100));
/// How long the process's exit waits for the library's threads to finish a step.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

// Vectors

/// A vector with no maximum reserves addresses for this many times its size, so that it seldom moves.
pub const VECTOR_ADDRESS_FACTOR: usize = 256;
/// It reserves at least this much.
pub const MIN_VECTOR_ADDRESSES: usize = GIB;
/// Once a pool has reserved more than this, its vectors take only the addresses that they need and a
/// margin. The driver grants 64 TiB, and 100,000 forks of 512 MiB need 49.
pub const PLENTIFUL_ADDRESSES: usize = 8 << 40;
/// That margin, for a new vector or one that has shrunk.
pub const NEW_VECTOR_MARGIN_SHARE: usize = 16;
/// The same for one that has outgrown its addresses, and is likely to go on growing.
pub const MOVED_VECTOR_MARGIN_SHARE: usize = 4;
/// The least margin.
pub const MIN_VECTOR_MARGIN: usize = 32 * MIB;
/// With more dropped forks than this still in use by queued work, a new fork waits for them.
pub const MAX_SPENT_WINDOWS: usize = 1024;
/// A mapped vector grows by at least this share, so that small appends share driver calls.
pub const VECTOR_GROWTH_SHARE: usize = 36;
/// The pool may hold this much more than its peak in use before it takes vectors' spare memory back.
/// Vectors that grow side by side would otherwise take from each other what all are about to need.
pub const VECTOR_SLACK: usize = 16;
/// How many dropped vectors may keep their memory for new ones.
pub const MAX_DROPPED_VECTORS: usize = 256;
/// From this share of a granule on, a vector takes over a dropped one if that is waiting.
pub const EARLY_ADOPTION_SHARE: usize = 32;
/// It does so only while a granule for each live vector is less than this share of the capacity.
pub const EARLY_VECTORS_SHARE: usize = 32;
/// A fork copies whole granules of up to this share of the length, sooner than split their chunk.
pub const FORK_COPY_SHARE: usize = 128;
/// A vector counts as growing steadily after this many appends.
pub const STEADY_APPENDS: u8 = 2;
/// Its next growth is then mapped this many appends before it is due.
pub const APPENDS_AHEAD: usize = 16;
/// Vectors often grow together, and the background thread would fight them for the heap's lock. So
/// it starts once no request has come for this long.
pub const AHEAD_DELAY: Duration = Duration::from_micros(20);
/// It starts anyway after this many such delays.
pub const MAX_AHEAD_DELAYS: usize = 8;

// Arenas

/// A new segment is as large as all before it together, and at least this.
pub const MIN_SEGMENT: usize = MIB;
/// It is at most this, which bounds what an arena holds unused.
pub const MAX_SEGMENT: usize = 32 * MIB;
/// A request for more than this share of a new segment gets one of just its size, so that the ends
/// which segments leave unused stay small.
pub const OWN_SEGMENT_SHARE: usize = 8;
/// How much of a segment a thread takes at once, to allocate from with no locked instruction.
pub const ARENA_LEASE: usize = 128 * KIB;
/// The most that is thrown away of one lease to start another.
pub const ARENA_SCRAP: usize = ARENA_LEASE / 8;

// Copies

/// A shorter copy has so few chunks that the driver is as fast as the copy kernel.
pub const MIN_KERNEL_COPY: usize = 16 * MIB;
/// A longer upload is waited for, and not copied to a staging buffer.
pub const MAX_STAGED_UPLOAD: usize = 4 * MIB;
/// How much of an iterator is gathered for each upload.
pub const UPLOAD_BATCH: usize = MIB;
/// The most scratch memory that an overlapping copy takes.
pub const COPY_SCRATCH: usize = 4 * MIB;
/// A fill with a value that the driver cannot repeat starts by uploading about this much.
pub const FILL_SEED: usize = 32 * KIB;

// Other libraries

/// What the pool leaves free after an out-of-memory error, and before it overflows. cuBLAS, cuDNN,
/// cuFFT and cuSOLVER together need about 435 MiB to start.
pub const LIBRARY_ROOM: usize = 512 * MIB;
/// On a small card it is at most this share.
pub const LIBRARY_SHARE: usize = 8;
/// A program that has made this many requests since its error has gone on with a full card. Until
/// then, or until the room is there, each free and each large request locks the heap.
pub const REQUESTS_AFTER_FAILURE: usize = 64;

// Sleep

/// How much is mapped or released at a time, while the next part is copied. The heap is locked for
/// those calls. It is also how much host memory a thread prepares at a time.
pub const MOVE_BATCH: usize = 128 * MIB;
/// With this many threads, the kernel clears huge pages about half as fast as the link fills them.
pub const BACKUP_THREADS: usize = 8;
/// A sleep leaves the host at least this much, as the kernel's figure is an estimate.
pub const HOST_MARGIN: usize = 256 * MIB;

// Other processes

/// How long an exporter has for an answer.
pub const EXPORTER_TIMEOUT: Duration = Duration::from_secs(10);
/// The listener's pause after a failure that would come again at once, as when descriptors run out.
pub const LISTENER_BACKOFF: Duration = Duration::from_millis(10);
/// How long a dead importer's blocks are kept after its process has ended, unless they are dedicated.
/// The driver may put off its clean-up, and tells no other process when the kernels have stopped.
pub const DEAD_IMPORTER_GRACE: Duration = Duration::from_secs(2);
/// How long a pool has to give its figures. Only a sleep, a wake or a compaction keeps its lock as long.
pub const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a trim from outside waits for work that is queued on the cache: most training steps.
pub const REMOTE_TRIM_PATIENCE: Duration = Duration::from_secs(5);
/// How long a pool has for such a trim in all, which leaves time to release a whole card of granules.
pub const REMOTE_TRIM_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a pool waits for work on the cache that a neighbour wants. That one's request is blocked.
pub const SPARE_PATIENCE: Duration = Duration::from_secs(1);
/// How long a request waits for its neighbours while the card's free memory does not grow. It is more
/// than their patience, so that only one that is stopped or stuck takes as long.
pub const NEIGHBOUR_TIMEOUT: Duration = Duration::from_secs(2);
/// How often one request gets memory from its neighbours. Others may take that first, and for ever.
pub const NEIGHBOUR_ROUNDS: usize = 4;
/// The pause between two looks at the GPU or the card during those waits. Each look takes the heap's
/// lock or makes a driver call, beside a program that is at work.
pub const CONTROL_POLL: Duration = Duration::from_millis(10);
/// A card that had another process is not checked again for this long, since NVML is slow.
pub const SHARED_CARD_RECHECK: Duration = Duration::from_millis(100);
