//! The loops of `worker.hpp` for vmpool, with default settings or with compaction allowed.
//! `workers.py` describes the requests and the replies.

use std::ffi::{CString, c_void};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, io, ptr, thread};

use vmpool::{DeviceBuffer, Pool, Stream};
use vmpool_sys::{CUfunction, CUstream, Driver};

type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

struct Op {
    /// 0 frees the slot.
    bytes: usize,
    slot: u32,
    stream: u32,
}

fn read_trace(path: &str) -> Result<Vec<Op>> {
    let op = |record: &[u8; 16]| {
        let record = u128::from_le_bytes(*record);
        Op { bytes: record as usize, slot: (record >> 64) as u32, stream: (record >> 96) as u32 }
    };
    Ok(fs::read(path)?.as_chunks().0.iter().map(op).collect())
}

/// The kernel of `touch.ptx`, in the primary context.
struct Touch {
    driver: &'static Driver,
    kernel: CUfunction,
}

impl Touch {
    fn load(path: &str) -> Result<Self> {
        let (driver, ptx) = (Driver::load()?, CString::new(fs::read(path)?)?);
        let (mut context, mut module, mut kernel) = Default::default();
        // SAFETY: both strings end in a NUL, and each other pointer is to what its call writes.
        unsafe {
            driver.cuInit(0).ok()?;
            driver.cuDevicePrimaryCtxRetain(&mut context, 0).ok()?;
            driver.cuCtxSetCurrent(context).ok()?;
            driver.cuModuleLoadData(&mut module, ptx.as_ptr().cast()).ok()?;
            driver.cuModuleGetFunction(&mut kernel, module, c"touch".as_ptr()).ok()?;
        }
        let touch = Self { driver, kernel };
        // SAFETY: touches nothing. The driver finishes loading at the first launch.
        unsafe { touch.launch(0, 0, ptr::null_mut()) };
        touch.synchronize()?;
        Ok(touch)
    }

    /// # Safety
    /// `bytes` at `address` may be written in the order of `stream`.
    unsafe fn launch(&self, mut address: u64, bytes: usize, stream: CUstream) {
        let mut words = bytes as u64 / 16;
        let groups = (words / 256 + 1).min(1024) as u32;
        let mut pointers = [(&raw mut address).cast::<c_void>(), (&raw mut words).cast()];
        let (kernel, arguments, none) = (self.kernel, pointers.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the kernel takes these two arguments, and the caller vouches for the memory.
        unsafe {
            self.driver.cuLaunchKernel(kernel, groups, 1, 1, 256, 1, 1, 0, stream, arguments, none)
        }
        .ok()
        .expect("cuLaunchKernel");
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: takes no argument.
        Ok(unsafe { self.driver.cuCtxSynchronize() }.ok()?)
    }
}

/// One thread's way through a trace.
struct Replay<'a> {
    ops: &'a [Op],
    streams: &'a [Stream],
    blocks: Vec<Option<DeviceBuffer<u8>>>,
}

impl<'a> Replay<'a> {
    fn new(ops: &'a [Op], streams: &'a [Stream]) -> Self {
        let slots = ops.iter().map(|op| op.slot + 1).max().unwrap_or(0);
        Self { ops, streams, blocks: (0..slots).map(|_| None).collect() }
    }

    fn pass(&mut self, work: impl Fn(&DeviceBuffer<u8>, &Stream)) -> vmpool::Result<()> {
        for op in self.ops {
            let block = &mut self.blocks[op.slot as usize];
            if op.bytes == 0 {
                *block = None;
            } else {
                let stream = &self.streams[op.stream as usize];
                work(block.insert(stream.alloc(op.bytes)?), stream);
            }
        }
        Ok(())
    }
}

struct Worker {
    touch: Touch,
    /// Whether to take each stream's raw handle, as a program that launches kernels does.
    raw: bool,
    compact: bool,
}

impl Worker {
    fn streams(&self, pool: &Pool, count: usize) -> Result<Vec<Stream>> {
        let streams = (0..count).map(|_| pool.create_stream()).collect::<Result<Vec<_>, _>>()?;
        for stream in streams.iter().filter(|_| self.raw) {
            let _ = stream.as_raw();
        }
        Ok(streams)
    }

    fn passes(&self, paths: &str, limit: usize, passes: usize, kernels: bool) -> Result<Vec<f64>> {
        let traces = paths.split('\t').map(read_trace).collect::<Result<Vec<_>>>()?;
        let mut builder = Pool::builder();
        if self.compact {
            // SAFETY: this thread alone uses the pool, and captures nothing.
            builder = unsafe { builder.compact_before_out_of_memory() };
        }
        let pool = if limit == 0 { builder } else { builder.limit(limit) }.build()?;
        let count = traces.iter().flatten().map(|op| op.stream as usize + 1).max().unwrap_or(0);
        let streams = self.streams(&pool, count)?;
        let mut replays: Vec<_> = traces.iter().map(|ops| Replay::new(ops, &streams)).collect();
        let (mut reply, mut calls) = (vec![0.0], vec![pool.stats().driver_calls]);
        for pass in 0..passes {
            let replay = &mut replays[pass % traces.len()];
            let start = Instant::now();
            if kernels {
                // SAFETY: the block is live, and is freed in the order of this stream.
                replay.pass(|block, stream| unsafe {
                    self.touch.launch(block.address(), block.len(), stream.as_raw());
                })?;
            } else {
                replay.pass(|_, _| {})?;
            }
            reply.push(start.elapsed().as_secs_f64());
            self.touch.synchronize()?;
            reply.push(start.elapsed().as_secs_f64());
            calls.push(pool.stats().driver_calls);
        }
        reply[0] = pool.stats().peak_held as f64;
        reply.extend(calls.windows(2).map(|pair| (pair[1] - pair[0]) as f64));
        Ok(reply)
    }

    fn threads(&self, ops: &[Op], threads: usize, streams: usize, ms: usize) -> Result<Vec<f64>> {
        let pool = Pool::builder().build()?;
        let streams = self.streams(&pool, streams)?;
        let started = Barrier::new(threads + 1);
        let (warm, stop) = (AtomicBool::new(false), AtomicBool::new(false));
        let work = |stream| {
            let mut replay = Replay::new(ops, stream);
            let first = replay.pass(|_, _| {});
            started.wait();
            first?;
            while !warm.load(Ordering::Relaxed) {
                replay.pass(|_, _| {})?;
            }
            let (start, mut passes) = (Instant::now(), 0u32);
            while passes == 0 || !stop.load(Ordering::Relaxed) {
                replay.pass(|_, _| {})?;
                passes += 1;
            }
            Ok((start, Instant::now(), passes))
        };
        let shifts = thread::scope(|scope| {
            let each = streams.chunks(1).cycle().take(threads);
            let running: Vec<_> = each.map(|stream| scope.spawn(move || work(stream))).collect();
            started.wait();
            for flag in [&warm, &stop] {
                thread::sleep(Duration::from_millis(ms as u64));
                flag.store(true, Ordering::Relaxed);
            }
            let shifts =
                running.into_iter().map(|thread| thread.join().expect("a thread panicked"));
            shifts.collect::<vmpool::Result<Vec<_>>>()
        })?;
        let all = shifts.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1), a.2 + b.2));
        let (start, end, passes) = all.ok_or("no threads")?;
        Ok(vec![f64::from(passes) / (end - start).as_secs_f64()])
    }

    fn answer(&self, request: &str) -> Result<Vec<f64>> {
        match request.splitn(5, ' ').collect::<Vec<_>>()[..] {
            ["passes", limit, passes, kernels, paths] => {
                self.passes(paths, limit.parse()?, passes.parse()?, kernels != "0")
            }
            ["threads", threads, streams, ms, path] => {
                self.threads(&read_trace(path)?, threads.parse()?, streams.parse()?, ms.parse()?)
            }
            _ => Err(format!("bad request: {request}").into()),
        }
    }
}

fn main() -> Result<()> {
    let [_, ptx, mode] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("run.py starts this program".into());
    };
    let worker =
        Worker { touch: Touch::load(ptx)?, raw: mode == "raw", compact: mode == "compact" };
    println!("ok");
    for request in io::stdin().lines() {
        match worker.answer(&request?) {
            Ok(reply) => {
                println!("ok{}", reply.iter().map(|n| format!(" {n}")).collect::<String>())
            }
            Err(error) if error.downcast_ref().is_some_and(vmpool::Error::is_out_of_memory) => {
                println!("oom");
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
