//! Multiplies memory that cudarc owns, on cudarc's stream.
//!
//! `cargo run --features cudarc --example cudarc_slices`

use cudarc::driver::CudaContext;
use ferrogemm::{Gemm, Gpu, Stream, Tensor, TensorMut, bf16};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if let Err(reason) = Gpu::open(0) {
        println!("Skipped, since this example needs a GPU: {reason}");
        return Ok(());
    }
    let (m, n, k) = (64, 128, 256);
    let cuda = CudaContext::new(0)?.new_stream()?;
    let x = cuda.clone_htod(&vec![bf16::from_f32(0.5); m * k])?;
    let weights = cuda.clone_htod(&vec![bf16::from_f32(3.0); n * k])?;
    let mut y = cuda.alloc_zeros::<f32>(m * n)?;

    // SAFETY: the views are used only on `cuda`, and their guards last to the end of the block.
    unsafe {
        let (x, _x_guard) = Tensor::from_cudarc(&x, &[m, k], &cuda)?;
        let (weights, _weights_guard) = Tensor::from_cudarc(&weights, &[n, k], &cuda)?;
        let (y, _y_guard) = TensorMut::from_cudarc(&mut y, &[m, n], &cuda)?;
        Gemm::new(x, weights.t()).run(&Stream::from_cudarc(&cuda)?, y)?;
    }

    let y = cuda.clone_dtoh(&y)?;
    cuda.synchronize()?;
    assert!(y.iter().all(|&value| value == 1.5 * k as f32));
    println!("Every element is {}", y[0]);
    Ok(())
}
