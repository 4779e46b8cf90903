//! A cuBLAS product through cudarc, on a matrix that grows. cuBLAS runs on another stream than the
//! one that writes and reads the matrices, and the pool orders the two.
//!
//! It needs a GPU and the cuBLAS library: `cargo run --example cublas`.

mod common;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use vmpool::{DeviceVec, Pool};

const OUTPUTS: usize = 32;
const INPUTS: usize = 256;
const SAMPLES_PER_STEP: usize = 500;

fn main() -> common::Result {
    let context = common::gpu()?;
    let cuda = context.new_stream()?;
    let blas = CudaBlas::new(cuda.clone())?;
    let pool = Pool::builder().cudarc_context(&context).build()?;
    // While this lives, the two streams wait for each other on the GPU, and the host does not.
    let _adopted = pool.adopt_cudarc_stream(&cuda)?;

    // Column-major, so a new sample is a new column at the end. Small integers keep sums exact.
    let weight = |index: usize| (index % 5) as f32 - 2.0;
    let sample = |index: usize| (index % 11) as f32;
    let weights = pool.stream().alloc_from(&Vec::from_iter((0..OUTPUTS * INPUTS).map(weight)))?;
    let mut samples = DeviceVec::new(pool.stream());

    for count in (1..=4).map(|step| step * SAMPLES_PER_STEP) {
        samples.extend((samples.len()..count * INPUTS).map(sample))?;
        let mut product = pool.stream().alloc::<f32>(OUTPUTS * count)?;
        let [m, n, k] = [OUTPUTS, count, INPUTS].map(|size| size as i32);
        let (transa, transb, alpha, beta) = (CUBLAS_OP_N, CUBLAS_OP_N, 1.0, 0.0);
        let config = GemmConfig { transa, transb, m, n, k, alpha, lda: m, ldb: k, beta, ldc: m };
        // SAFETY: the matrices are m by k, k by n and m by n.
        unsafe { blas.gemm(config, &weights, &samples, &mut product) }?;

        for (index, value) in product.to_vec()?.into_iter().enumerate() {
            let (row, column) = (index % OUTPUTS, index / OUTPUTS);
            let terms =
                (0..INPUTS).map(|i| weight(i * OUTPUTS + row) * sample(column * INPUTS + i));
            assert_eq!(value, terms.sum::<f32>(), "row {row}, column {column}");
        }
        println!("{OUTPUTS} x {INPUTS} times {INPUTS} x {count} matches the host's product");
    }
    Ok(())
}
