//! A cudarc program that knows nothing of vmpool. It takes new buffers of varying length on two
//! streams, and finds primes with them or, given `copies`, only copies through them.
//!
//! It needs a GPU, and prints the two lines that compare.py reads.

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream};
use cudarc::driver::{LaunchConfig, PushKernelArg};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WORDS: u32 = 1 << 22;

fn count_primes(stream: &Arc<CudaStream>, kernel: &CudaFunction, count: u32) -> Result<u32> {
    let mut primes = stream.alloc_zeros::<u32>(count as usize)?;
    let mut found = stream.alloc_zeros::<u32>(1)?;
    let mut launch = stream.launch_builder(kernel);
    launch.arg(&mut primes).arg(&mut found).arg(&2_u32).arg(&count);
    // SAFETY: these are the kernel's parameters, and there is room for `count` primes.
    unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }?;
    Ok(stream.clone_dtoh(&found)?[0])
}

fn copy(stream: &Arc<CudaStream>, source: &CudaSlice<u32>, len: usize) -> Result<u32> {
    let mut copy = stream.alloc_zeros::<u32>(len)?;
    stream.memcpy_dtod(&source.slice(..len), &mut copy)?;
    Ok(stream.clone_dtoh(&copy.slice(len - 1..))?[0])
}

fn main() -> Result<()> {
    let only_copies = std::env::args().any(|argument| argument == "copies");
    let context = CudaContext::new(0)?;
    let module =
        context.load_module(include_str!("../../../examples/kernels/primes.ptx").into())?;
    let kernel = module.load_function("append_primes")?;
    let streams = [context.new_stream()?, context.new_stream()?];
    let source = streams[0].clone_htod(&Vec::from_iter(0..WORDS))?;
    let step = |round: u32| {
        let (stream, len) = (&streams[round as usize % 2], (round % 64 + 1) * (WORDS / 64));
        match only_copies {
            true => copy(stream, &source, len as usize),
            false => count_primes(stream, &kernel, len / 4),
        }
    };
    let (mut result, mut fastest) = (0, f64::INFINITY);
    for _ in 0..6 {
        let start = Instant::now();
        result = (0..1920).map(|round| step(round).map(u64::from)).sum::<Result<u64>>()?;
        fastest = fastest.min(start.elapsed().as_secs_f64());
    }
    println!("result {result}\nseconds {fastest:.6}");
    Ok(())
}
