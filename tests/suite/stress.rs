//! Many threads and streams on one tight pool, with every block's contents checked.
//!
//! `VMPOOL_STRESS_OPERATIONS`, `VMPOOL_STRESS_SECONDS` and `VMPOOL_STRESS_SEED` change the run.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;
use vmpool::{DeviceBuffer, DeviceSliceMut, DeviceVec, Pool, Result, Sleep, Stream, Tag};

use crate::common::*;

const THREADS: u64 = 8;
const LIMIT: usize = 384 * MIB;

fn setting(name: &str) -> Option<u64> {
    std::env::var(format!("VMPOOL_STRESS_{name}")).ok().map(|value| value.parse().unwrap())
}

/// Memory whose words should all be `stamp`.
struct Held<M> {
    memory: M,
    stamp: u32,
}

struct Shared<'a> {
    rig: &'a Rig,
    pool: Pool,
    streams: Vec<Stream>,
    /// Blocks on their way to another thread.
    mailbox: Mutex<Vec<Held<DeviceBuffer<u32>>>>,
    /// Wrong words that kernels have found.
    errors: DeviceBuffer<u32>,
}

impl Shared<'_> {
    /// Checks for `old`, if given, and writes `new`. A kernel does all of it without waiting; the
    /// host backend does its ends and middle, so as not to touch every page.
    fn exchange(
        &self,
        mut memory: DeviceSliceMut<'_, u32>,
        old: Option<u32>,
        new: u32,
    ) -> Result<()> {
        if on_gpu() {
            let check = old.map(|old| (old, self.errors.address()));
            gpu::exchange(memory.stream().as_raw(), memory.address(), memory.len(), check, new);
            return Ok(());
        }
        let places = [0, memory.len() / 2, memory.len() - 1];
        for at in places.into_iter().filter(|_| old.is_some()) {
            assert_eq!(Some(memory.get(at)?), old, "word {at} of {memory:?}");
        }
        places.into_iter().try_for_each(|at| memory.set(at, new))
    }

    /// Returns how many operations it did, and how many of those ran out of memory.
    fn work(&self, mut rng: Rng, is_over: impl Fn(u64) -> bool) -> [u64; 2] {
        let mut stream = self.pool.create_stream().unwrap();
        // Only this thread has the memory of this tag.
        let sleepy = self.pool.tag(&format!("{:?}", std::thread::current().id())).unwrap();
        let mut sleeper = None;
        let mut blocks: Vec<Held<DeviceBuffer<u32>>> = Vec::new();
        let mut vec = Held { memory: DeviceVec::<u32>::new(&stream), stamp: 0 };
        let (mut _blocker, mut done, mut refused) = (None, 0, 0);
        while !is_over(done) {
            let (stamp, shared) = (rng.u32(..), &self.streams[rng.usize(..self.streams.len())]);
            let most = if rng.u8(..8) == 0 { 6 * MIB } else { 64 << rng.u8(..11) };
            let words = rng.usize(1..=most);
            let outcome = match rng.u16(..1000) {
                0..450 if blocks.len() < 96 => (if rng.bool() { &stream } else { shared })
                    .alloc(words)
                    .and_then(|mut memory| {
                        self.exchange(memory.as_mut_slice(), None, stamp)?;
                        blocks.push(Held { memory, stamp });
                        Ok(())
                    }),
                0..950 if blocks.is_empty() => {
                    blocks.extend(self.mailbox.lock().unwrap().pop());
                    Ok(())
                }
                0..850 => {
                    // A block's last use is a write, which would damage a block that reused it early.
                    let mut block = blocks.swap_remove(rng.usize(..blocks.len()));
                    let old = Some(block.stamp).filter(|_| on_gpu() || rng.bool());
                    let user = if rng.u8(..8) == 0 {
                        shared.clone()
                    } else {
                        block.memory.stream().clone()
                    };
                    block.memory.on(&user).and_then(|view| self.exchange(view, old, !stamp))
                }
                850..950 => {
                    let mut mailbox = self.mailbox.lock().unwrap();
                    if mailbox.len() < 32 {
                        mailbox.extend(blocks.pop())
                    } else {
                        blocks.append(&mut mailbox)
                    }
                    Ok(())
                }
                950..980 => self.resize(&mut vec, words, stamp),
                980..983 => {
                    vec.memory = DeviceVec::new(&stream);
                    Ok(())
                }
                983 => self.pool.create_stream().map(|new| stream = new),
                984 => {
                    self.pool.tag("shared").and_then(|it| it.stream(shared)).map(|it| stream = it)
                }
                985 => self.pool.trim().map(|_| check(&self.pool)),
                986 => self.sleep_or_wake(&sleepy, &mut sleeper, words),
                _ => {
                    _blocker = (!on_gpu()).then(|| self.rig.block(shared));
                    Ok(())
                }
            };
            if let Err(error) = outcome {
                assert!(error.is_out_of_memory(), "{error}");
                blocks.truncate(blocks.len() / 2);
                refused += 1;
            }
            done += 1;
        }
        [done, refused]
    }

    fn sleep_or_wake(&self, tag: &Tag, block: &mut Option<Stamped>, size: usize) -> Result<()> {
        if tag.is_asleep() {
            return tag.wake().map(|()| block.iter().for_each(Stamped::verify));
        }
        *block = Some(Stamped::new(&tag.stream(self.pool.stream())?, size, size)?);
        put_tag_to_sleep(tag, Sleep::KeepContents).map(drop)
    }

    fn resize(&self, vec: &mut Held<DeviceVec<u32>>, words: usize, stamp: u32) -> Result<()> {
        let Held { memory, stamp: old } = vec;
        memory.reserve(words.saturating_sub(memory.len()))?;
        if !memory.is_empty() {
            self.exchange(memory.as_mut_slice(), Some(*old), !stamp)?;
        }
        memory.set_len(words)?;
        self.exchange(memory.as_mut_slice(), None, stamp)?;
        *old = stamp;
        memory.shrink_to_fit()
    }
}

#[test]
fn threads_streams_vectors_and_trims_under_a_tight_limit() {
    let (rig, pool) = Rig::with(|builder| builder.limit(LIMIT).max_chunk(8 * MIB));
    let streams = (0..4).map(|_| pool.create_stream().unwrap()).collect();
    let errors = pool.stream().alloc_zeros(1).unwrap();
    pool.stream().synchronize().unwrap();
    let shared = Shared { rig: &rig, pool, streams, mailbox: Mutex::default(), errors };

    let deadline = setting("SECONDS").map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let each = setting("OPERATIONS").unwrap_or(100_000) / THREADS;
    let is_over = |done| deadline.map_or(done >= each, |deadline| Instant::now() >= deadline);
    let mut seeds = Rng::with_seed(setting("SEED").unwrap_or(1));
    let [done, refused] = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS)
            .map(|_| (seeds.fork(), &shared))
            .map(|(rng, shared)| scope.spawn(move || shared.work(rng, is_over)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .fold([0; 2], |[a, b], [c, d]| [a + c, b + d])
    });
    println!("{done} operations, {refused} out of memory");

    shared.mailbox.lock().unwrap().clear();
    shared.pool.trim().unwrap();
    assert_eq!(shared.errors.get(0).unwrap(), 0);
    let stats = shared.pool.stats();
    assert!(stats.live == 4 && stats.peak_held <= LIMIT, "{stats}");
    assert!(shared.pool.take_error().is_none());
    check(&shared.pool);
}
