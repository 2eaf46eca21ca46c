//! Multiplies memory that is known only by its address, as a binding for another framework would.
//!
//! This uses host memory, so it runs anywhere: `cargo run --example raw_pointers`. For a GPU, pass
//! device addresses with `Device::Cuda(ordinal)`, and wrap the `CUstream` with `Stream::from_raw`.

use ferrogemm::{DType, Device, Gemm, Result, Stream, Tensor, TensorMut, f16};

fn main() -> Result<()> {
    // Two rows of two values, each followed by one element of padding.
    let matrix = [1.0, 2.0, f32::NAN, 3.0, 4.0, f32::NAN].map(f16::from_f32);
    let mut product = [0.0_f32; 4];
    let (source, target) = (matrix.as_ptr() as u64, product.as_mut_ptr() as u64);

    // SAFETY: both arrays cover their views, and nothing else uses them until the work is done.
    unsafe {
        let a = Tensor::from_raw_parts(source, DType::F16, Device::Cpu, &[2, 2], &[3, 1])?;
        let out = TensorMut::from_raw_parts(target, DType::F32, Device::Cpu, &[2, 2], &[2, 1])?;
        Gemm::new(a, a).alpha(10.0).run(&Stream::cpu(), out)?;
    }

    println!("{product:?}");
    assert_eq!(product, [70.0, 100.0, 150.0, 220.0]);
    Ok(())
}
