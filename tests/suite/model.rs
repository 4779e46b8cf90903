//! Random operations against a shadow model of what must be where.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use vmpool::testing::{HostCard, Probe};
use vmpool::{DeviceVec, ErrorKind, Pool, PoolBuilder, Sleep, Stream, Tag};

use crate::common::*;

const VECTORS: usize = 4;

/// A vector, and the bytes that have been written to it.
struct Shadowed {
    vec: DeviceVec<u8>,
    written: BTreeMap<usize, u8>,
}

impl Shadowed {
    fn new(stream: &Stream, has_max_capacity: bool) -> Self {
        let vec = match has_max_capacity.then(|| DeviceVec::with_max_capacity(stream, 64 * MIB)) {
            Some(Err(error)) if error.kind() == ErrorKind::Asleep => DeviceVec::new(stream),
            vec => vec.map_or_else(|| DeviceVec::new(stream), Result::unwrap),
        };
        Self { vec, written: BTreeMap::new() }
    }

    fn is_asleep(&self) -> bool {
        self.vec.record_use(self.vec.stream()).is_err()
    }

    fn verify(&self) {
        self.written.iter().for_each(|(&at, &value)| assert_eq!(self.vec.get(at).unwrap(), value));
    }

    fn write(&mut self, at: usize, seed: usize) -> vmpool::Result<()> {
        self.vec.set(at, seed as u8).map(|()| _ = self.written.insert(at, seed as u8))
    }

    fn resize(&mut self, len: usize, seed: usize) -> vmpool::Result<()> {
        self.vec.reserve(len.saturating_sub(self.vec.len()))?;
        self.vec.set_len(len)?;
        self.written.split_off(&len);
        self.write(len - 1, seed)?;
        self.vec.shrink_to_fit()
    }

    /// Such appends make the background thread map ahead, with no call of `map_ahead`.
    fn append_in_small_steps(&mut self, seed: usize) -> vmpool::Result<()> {
        for _ in 0..8 {
            let len = (self.vec.len() + MIB).min(64 * MIB);
            self.vec.reserve(len.saturating_sub(self.vec.len()))?;
            self.vec.set_len(len.max(self.vec.len()))?;
            self.write(len - 1, seed)?;
        }
        Ok(())
    }

    fn fork(&mut self) -> vmpool::Result<Self> {
        Ok(Self { vec: self.vec.fork()?, written: self.written.clone() })
    }
}

#[derive(Clone, Debug)]
enum Operation {
    Allocate {
        stream: usize,
        bytes: usize,
        align: usize,
    },
    Dedicate {
        stream: usize,
        bytes: usize,
    },
    Free(usize),
    /// Exports a block if it may be, and imports it into another pool for a moment.
    Share {
        block: usize,
        is_freed_first: bool,
    },
    /// Lets the out-of-memory callback evict a block.
    Unpin(usize),
    /// Stamps a block again, from another stream.
    Lend {
        block: usize,
        stream: usize,
    },
    Resize {
        vector: usize,
        bytes: usize,
    },
    Fork {
        from: usize,
        to: usize,
    },
    Write {
        vector: usize,
        at: usize,
    },
    MapAhead {
        vector: usize,
        bytes: usize,
    },
    SmallAppends(usize),
    DropVector(usize),
    Block(usize),
    ReplaceStream(usize),
    /// Asks for the largest block that the promise allows.
    Largest(usize),
    Trim,
    Compact,
    SleepAndWake,
    /// Puts a tag to sleep, or wakes it.
    Toggle(usize),
}

fn operation() -> impl Strategy<Value = Operation> {
    let bytes = || prop_oneof![1..300 * KIB, 1..8 * MIB, 1..60 * MIB];
    let align = prop_oneof![4 => Just(0), 1 => 0..24_u32].prop_map(|bits| 1 << bits);
    prop_oneof![
        24 => (0..3_usize, bytes(), align).prop_map(|(stream, bytes, align)| Operation::Allocate { stream, bytes, align }),
        1 => (0..3_usize, bytes()).prop_map(|(stream, bytes)| Operation::Dedicate { stream, bytes }),
        18 => any::<usize>().prop_map(Operation::Free),
        3 => any::<(usize, bool)>().prop_map(|(block, is_freed_first)| Operation::Share { block, is_freed_first }),
        4 => any::<usize>().prop_map(Operation::Unpin),
        4 => (any::<usize>(), 0..3_usize).prop_map(|(block, stream)| Operation::Lend { block, stream }),
        7 => (0..VECTORS, bytes()).prop_map(|(vector, bytes)| Operation::Resize { vector, bytes }),
        5 => (0..VECTORS, 0..VECTORS).prop_map(|(from, to)| Operation::Fork { from, to }),
        3 => (0..VECTORS, any::<usize>()).prop_map(|(vector, at)| Operation::Write { vector, at }),
        1 => (0..VECTORS, bytes()).prop_map(|(vector, bytes)| Operation::MapAhead { vector, bytes }),
        2 => (0..VECTORS).prop_map(Operation::SmallAppends),
        2 => (0..VECTORS).prop_map(Operation::DropVector),
        4 => (0..3_usize).prop_map(Operation::Block),
        1 => (0..3_usize).prop_map(Operation::ReplaceStream),
        2 => (0..3_usize).prop_map(Operation::Largest),
        4 => (0..2_usize).prop_map(Operation::Toggle),
        1 => prop_oneof![4 => Just(Operation::Trim), 2 => Just(Operation::Compact), 1 => Just(Operation::SleepAndWake)],
    ]
}

fn is_asleep(block: &Stamped) -> bool {
    block.buffer.record_use(block.buffer.stream()).is_err()
}

/// An export must have no other of `spans` in its granules.
fn share(importer: &Pool, block: Stamped, is_freed_first: bool, spans: &[(u64, usize)]) {
    let ticket = match block.buffer.export() {
        Err(error) if is_asleep(&block) => return assert_eq!(error.kind(), ErrorKind::Asleep),
        Err(error) => return assert_eq!(error.kind(), ErrorKind::InvalidRequest),
        Ok(ticket) => ticket,
    };
    let start = block.buffer.address();
    let end = start + block.buffer.len().next_multiple_of(GRANULE) as u64;
    assert_eq!(start % GRANULE as u64, 0);
    assert!(!spans.iter().any(|&(other, _)| (start + 1..end).contains(&other)));
    // SAFETY: nothing works on the import.
    let import = unsafe { importer.stream().import::<u8>(&ticket) }.unwrap();
    if is_freed_first { drop((block, import)) } else { drop((import, block)) }
}

fn run(
    rig: &Rig,
    builder: PoolBuilder,
    (limit, has_tags): (usize, bool),
    operations: Vec<Operation>,
) -> Result<(), TestCaseError> {
    let probe = Probe::new();
    let pool = builder.probe(probe.clone()).build()?;
    // On a card of its own, so that the end of an import waits for none of the pool's work.
    let importer = if on_gpu() { rig.pool() } else { host_pool(HostCard::new(GIB)) };
    let (mut streams, tags) = (new_streams::<3>(&pool), [pool.tag("a")?, pool.tag("b")?]);
    if has_tags {
        [streams[1], streams[2]] = [tags[0].stream(&streams[0])?, tags[1].stream(&streams[2])?];
    }
    let mut dedicated = Vec::new();
    let mut vectors: [_; VECTORS] = std::array::from_fn(|n| Shadowed::new(&streams[n % 3], n == 0));
    let (mut blocks, mut blockers) = (Vec::<Stamped>::new(), Vec::new());
    let unpinned = Arc::new(Mutex::new(Vec::<Stamped>::new()));
    let hook = pool.on_out_of_memory({
        let unpinned = Arc::clone(&unpinned);
        move |_| unpinned.lock().unwrap().pop().is_some()
    });
    let mut spans: Vec<(u64, usize)> = Vec::new();
    // How much of `spans` is the same memory again.
    let mut repeated = 0;
    // The starts of those `spans` that sleep.
    let mut off_card = Vec::new();
    for (seed, operation) in operations.into_iter().chain([Operation::Largest(0)]).enumerate() {
        let could_fit = matches!(operation, Operation::Allocate { bytes, .. } | Operation::Resize { bytes, .. } if bytes < limit / 2);
        let was_any_asleep = tags.iter().any(Tag::is_asleep);
        let outcome = match operation {
            Operation::Allocate { stream, bytes, align } => {
                streams[stream].alloc_aligned(bytes, align).map(|buffer| {
                    assert_eq!(buffer.address() % align as u64, 0);
                    blocks.push(Stamped::over(buffer, seed).unwrap());
                })
            }
            Operation::Dedicate { stream, bytes } => {
                streams[stream].alloc_dedicated(bytes).map(|buffer| {
                    dedicated.push(buffer.address());
                    blocks.push(Stamped::over(buffer, seed).unwrap());
                })
            }
            Operation::Free(_)
            | Operation::Unpin(_)
            | Operation::Lend { .. }
            | Operation::Share { .. }
                if blocks.is_empty() =>
            {
                Ok(())
            }
            Operation::Free(block) => {
                drop(blocks.swap_remove(block % blocks.len()));
                Ok(())
            }
            Operation::Share { block, is_freed_first } => {
                share(&importer, blocks.swap_remove(block % blocks.len()), is_freed_first, &spans);
                Ok(())
            }
            Operation::Unpin(block) => {
                unpinned.lock().unwrap().push(blocks.swap_remove(block % blocks.len()));
                Ok(())
            }
            Operation::Lend { block, stream } => {
                let count = blocks.len();
                blocks[block % count].restamp(&streams[stream], seed)
            }
            Operation::Resize { vector, bytes } => vectors[vector].resize(bytes, seed),
            Operation::Fork { from, to } => vectors[from].fork().map(|fork| vectors[to] = fork),
            Operation::Write { vector, at } => {
                let at = at.checked_rem(vectors[vector].vec.len());
                at.map_or(Ok(()), |at| vectors[vector].write(at, seed))
            }
            Operation::MapAhead { vector, bytes } => {
                vectors[vector].vec.map_ahead(bytes);
                Ok(())
            }
            Operation::SmallAppends(vector) => vectors[vector].append_in_small_steps(seed),
            Operation::DropVector(vector) => {
                vectors[vector] = Shadowed::new(&streams[vector % 3], seed % 3 == 0);
                Ok(())
            }
            // A spinning kernel for each would take too long.
            Operation::Block(stream) => {
                blockers.extend((!on_gpu()).then(|| rig.block(&streams[stream])));
                Ok(())
            }
            Operation::ReplaceStream(stream) => {
                let new = pool.create_stream()?;
                let is_tagged = has_tags && stream > 0;
                streams[stream] = if is_tagged { tags[stream - 1].stream(&new)? } else { new };
                Ok(())
            }
            Operation::Largest(stream)
                if has_tags && stream > 0 && tags[stream - 1].is_asleep() =>
            {
                Ok(())
            }
            Operation::Largest(stream) => {
                let on_card = spans.iter().filter(|(start, _)| !off_card.contains(start));
                let repeated = if off_card.is_empty() { repeated } else { 0 };
                let largest = largest_promised(limit + repeated, on_card.copied());
                let before = unpinned.lock().unwrap().len();
                Stamped::new(&streams[stream], largest, seed)?;
                prop_assert_eq!(unpinned.lock().unwrap().len(), before, "a needless eviction");
                Ok(())
            }
            Operation::Trim => pool.trim().map(drop),
            Operation::Compact => compact(&pool).map(drop),
            // All of the tags together may be more than the pool can hold.
            Operation::SleepAndWake if was_any_asleep => Ok(()),
            Operation::SleepAndWake => sleep_and_wake(&pool, Sleep::KeepContents),
            Operation::Toggle(tag) if !has_tags || tags[tag].is_asleep() => tags[tag].wake(),
            Operation::Toggle(tag) => put_tag_to_sleep(&tags[tag], Sleep::KeepContents).map(drop),
        };
        let outcome = match outcome {
            Err(error) if was_any_asleep && error.kind() == ErrorKind::Asleep => Ok(()),
            outcome => outcome,
        };
        prop_assert!(
            outcome.as_ref().err().is_none_or(|error| error.is_out_of_memory()),
            "{outcome:?}"
        );

        let unpinned = unpinned.lock().unwrap();
        prop_assert!(outcome.is_ok() || !could_fit || unpinned.is_empty(), "too few evictions");

        let in_blocks = blocks
            .iter()
            .chain(&*unpinned)
            .map(|block| (block.buffer.address(), block.buffer.len()));
        let vecs = || vectors.iter().map(|it| &it.vec);
        spans = in_blocks.chain(vecs().map(|it| (it.address(), it.capacity()))).collect();
        spans.sort_unstable();
        prop_assert!(
            spans.windows(2).all(|pair| pair[0].0 + pair[0].1 as u64 <= pair[1].0),
            "overlap"
        );
        let sleeping = blocks.iter().chain(&*unpinned).filter(|it| is_asleep(it));
        let sleeping = sleeping.map(|it| it.buffer.address()).filter(|it| !dedicated.contains(it));
        let sleeping_vectors = vectors.iter().filter(|it| it.is_asleep());
        off_card = sleeping.chain(sleeping_vectors.map(|it| it.vec.address())).collect();
        let stats = pool.stats();
        repeated = spans.iter().map(|&(_, len)| len).sum::<usize>() - stats.live;
        // Each shared byte is in two vectors at least, and in all of them at most.
        let shared: usize = vecs().map(DeviceVec::shared_bytes).sum();
        prop_assert!((shared / 2..=shared - shared / VECTORS).contains(&repeated));
        prop_assert!(stats.peak_held <= limit);
        check(&pool);
    }
    // The work that was held back runs now, and must write only to its own memory.
    blockers.into_iter().rev().for_each(drop);
    drop(hook);
    blocks.append(&mut unpinned.lock().unwrap());
    let mut vectors = Vec::from(vectors);
    for tag in [None, Some(&tags[0]), Some(&tags[1])] {
        tag.map(Tag::wake).transpose()?;
        blocks.extract_if(.., |it| !is_asleep(it)).for_each(|it| it.verify());
        vectors.extract_if(.., |it| !it.is_asleep()).for_each(|it| it.verify());
    }
    prop_assert!(blocks.is_empty() && vectors.is_empty());
    pool.trim()?;
    prop_assert_eq!(pool.stats().held + pool.stats().asleep, 0);
    drop((streams, tags, pool));
    // Host memory that was freed in its sleep goes in the background.
    eventually(|| probe.open_handles() == 0);
    Ok(())
}

#[test]
fn no_overlap_no_loss_no_leak_and_the_promise_is_kept_within_the_limit() {
    let limit = prop_oneof![Just(GIB), 40 * MIB..200 * MIB];
    let max_chunk = prop::sample::select(&[2 * MIB, 8 * MIB, 64 * MIB, 128 * MIB][..]);
    let settings = (limit, max_chunk, prop::bool::weighted(0.25), any::<[bool; 2]>());
    let cases = (settings, prop::collection::vec(operation(), 1..150));
    let outcome = runner(if on_gpu() { 24 } else { 96 }).run(&cases, |(settings, operations)| {
        let ((limit, max_chunk, may_compact, [is_card_full, has_tags]), mut rig) =
            (settings, Rig::new());
        // A host card can be as small as the limit, and then the pool is given none.
        let is_card_full = is_card_full && rig.host.is_some();
        if is_card_full {
            rig.host = Some(HostCard::new(limit));
        }
        let builder = if may_compact { rig.compacting() } else { rig.builder() };
        let builder = if is_card_full { builder } else { builder.limit(limit) };
        run(&rig, builder.max_chunk(max_chunk), (limit, has_tags), operations)
    });
    outcome.unwrap();
}
