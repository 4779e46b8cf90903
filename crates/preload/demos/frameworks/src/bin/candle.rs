//! A forward and a backward pass through four layers. candle has no cache, so each tensor is a call
//! of `cuMemAllocAsync`.

use candle_core::{DType, Device, Tensor, Var};
use vmpool_framework_demos::{Result, WIDTH, measure};

fn main() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let layer = || {
        Var::from_tensor(&Tensor::full(1.0 / WIDTH as f32, (WIDTH, WIDTH), &device)?.contiguous()?)
    };
    let layers = [layer()?, layer()?, layer()?, layer()?];
    measure(|batch| {
        let input = Tensor::ones((batch, WIDTH), DType::F32, &device)?;
        let output = layers.iter().try_fold(input, |rows, layer| rows.matmul(layer)?.relu())?;
        let gradients = output.mean_all()?.backward()?;
        let first = gradients.get(&layers[0]).ok_or("the first layer has no gradient")?;
        Ok(first.get(0)?.get(0)?.to_scalar()?)
    })
}
