//! A linear layer in FP8: quantize activations and weights, then multiply them.
//!
//! Runs on the first GPU, or on the CPU if there is none: `cargo run --example fp8_linear`.

use ferrogemm::{Block, Buffer, E4M3, Gemm, Gpu, Operand, Quantize, Result, Stream, bf16};

/// FP8 values with their scales.
struct Quantized {
    values: Buffer<E4M3>,
    scales: Buffer<f32>,
    shape: [usize; 2],
    scale_shape: [usize; 2],
}

impl Quantized {
    fn new(stream: &Stream, data: &[f32], shape: [usize; 2], block: Block) -> Result<Self> {
        let scale_shape = block.scale_shape(shape[0], shape[1]);
        let mut values = stream.zeros(data.len())?;
        let mut scales = stream.zeros(scale_shape[0] * scale_shape[1])?;
        Quantize::new(stream.upload(data)?.tensor(&shape)?, block).run(
            stream,
            values.tensor_mut(&shape)?,
            scales.tensor_mut(&scale_shape)?,
        )?;
        Ok(Self { values, scales, shape, scale_shape })
    }

    fn operand(&self) -> Result<Operand<'_>> {
        let (values, scales) = (&self.values, &self.scales);
        Ok(Operand::scaled(values.tensor(&self.shape)?, scales.tensor(&self.scale_shape)?))
    }
}

fn main() -> Result<()> {
    let stream = if Gpu::count() > 0 { Gpu::open(0)?.new_stream()? } else { Stream::cpu() };
    let (tokens, outputs, inputs) = (16, 256, 512);
    let x: Vec<_> = (0..tokens * inputs).map(|index| (index as f32).sin()).collect();
    let weights: Vec<_> = (0..outputs * inputs).map(|index| (index as f32 + 1.0).sin()).collect();

    let x_fp8 = Quantized::new(&stream, &x, [tokens, inputs], Block::PerToken)?;
    let weights_fp8 = Quantized::new(&stream, &weights, [outputs, inputs], Block::PerBlock)?;
    let mut y = stream.zeros::<bf16>(tokens * outputs)?;
    Gemm::new(x_fp8.operand()?, weights_fp8.operand()?.t())
        .run(&stream, y.tensor_mut(&[tokens, outputs])?)?;

    let first = stream.download(&y)?[0].to_f32();
    let unquantized: f32 = x[..inputs].iter().zip(&weights).map(|(x, weight)| x * weight).sum();
    println!("y[0, 0] on {} is {first}; without quantization it is {unquantized}", stream.device());
    assert!((first / unquantized - 1.0).abs() < 0.03);
    Ok(())
}
