//! A chain of eight kernels that keeps each output, as a training step keeps its activations. cubecl
//! cuts those from pages of its own, which are all that the pool sees.

use cubecl::cuda::{CudaDevice, CudaRuntime};
use cubecl::prelude::*;
use vmpool_framework_demos::{WIDTH, measure};

#[cube(launch)]
fn number(output: &mut Array<f32>) {
    output[ABSOLUTE_POS] = f32::cast_from(UNIT_POS);
}

#[cube(launch)]
fn add_one(input: &Array<f32>, output: &mut Array<f32>) {
    output[ABSOLUTE_POS] = input[ABSOLUTE_POS] + 1.0;
}

fn main() -> vmpool_framework_demos::Result<()> {
    let client = CudaRuntime::client(&CudaDevice::default());
    measure(|batch| {
        let (len, row) = (batch * WIDTH, CubeDim::new_1d(WIDTH as u32));
        let rows = || CubeCount::Static(batch as u32, 1, 1);
        let outputs = [(); 8].map(|()| client.empty(len * size_of::<f32>()));
        // SAFETY: each has room for that many.
        let array = |index: usize| unsafe { ArrayArg::from_raw_parts(outputs[index].clone(), len) };
        number::launch::<CudaRuntime>(&client, rows(), row, array(0));
        for index in 1..outputs.len() {
            add_one::launch::<CudaRuntime>(&client, rows(), row, array(index - 1), array(index));
        }
        let last_row = outputs[7].clone().offset_start(((len - WIDTH) * size_of::<f32>()) as u64);
        Ok(f32::from_bytes(&client.read_one(last_row)?)[WIDTH - 1])
    })
}
