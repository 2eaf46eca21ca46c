//! From numbers to each format, rounded as `optimize_model` rounds a layer.

use ferrogemm::{
    DType, E4M3, Element, Format, Quantize, Result, ScaleRule, Stream, Tensor, TensorMut, bf16, f16,
};

use crate::QuantizedWeight;
use crate::scales::BLOCK;

/// Block FP8 takes no block's largest magnitude to be less than this.
const FLOOR: f32 = 1e-4;
/// 2^100, which lifts smaller blocks over the floor, and leaves their scales normal numbers.
const LIFT: f32 = (1_u128 << 100) as f32;

/// Larger magnitudes could be clipped by a scale's range, or be rounded up to infinity.
pub(super) fn largest(format: Format) -> f32 {
    match format.scale() {
        DType::F32 => f32::MAX,
        DType::F16 => 7.5 * f16::MAX.to_f32(),
        _ => f32::MAX / 2.0,
    }
}

/// NVFP4 needs a `tensor_scale`.
pub(super) fn quantize(
    mut numbers: Vec<f32>,
    shape: [usize; 2],
    format: Format,
    tensor_scale: Option<f32>,
) -> Result<QuantizedWeight> {
    let lifts = if format == Format::FP8_BLOCK {
        lift_small_blocks(&mut numbers, shape[1])
    } else {
        Vec::new()
    };
    let factor = Vec::from_iter(tensor_scale);
    let mut call = Quantize::to(Tensor::from_slice(&numbers, &shape)?, format);
    if format == Format::MXFP8 {
        // The OCP rule clips a block's largest values, by up to an eighth.
        call = call.scale_rule(ScaleRule::Ceil);
    } else if tensor_scale.is_some() {
        call = call.tensor_scale(Tensor::from_slice(&factor, &[])?);
    }
    let job = Job { call, format, shape };
    let weight = match (format.element(), format.scale()) {
        (DType::E4M3, DType::F32) => {
            job.run(E4M3::to_bits, |index, scale: f32| (scale / lifts[index]).to_le_bytes())
        }
        (DType::E4M3, _) => job.run(E4M3::to_bits, |_, exponent: u8| [exponent]),
        (_, DType::E4M3) => job.run(|pair: u8| pair, |_, scale: E4M3| [scale.to_bits()]),
        (_, DType::BF16) => job.run(|pair: u8| pair, |_, scale: bf16| scale.to_le_bytes()),
        (_, DType::F16) => job.run(|pair: u8| pair, |_, scale: f16| scale.to_le_bytes()),
        _ => job.run(|pair: u8| pair, |_, exponent: u8| [exponent]),
    }?;
    Ok(QuantizedWeight { tensor_scale: tensor_scale.map(|scale| vec![scale]), ..weight })
}

/// Returns what each block was multiplied by.
fn lift_small_blocks(numbers: &mut [f32], cols: usize) -> Vec<f32> {
    let mut lifts = Vec::new();
    for band in numbers.chunks_mut(BLOCK * cols) {
        for first in (0..cols).step_by(BLOCK) {
            let block = first..cols.min(first + BLOCK);
            let magnitudes =
                || band.chunks(cols).flat_map(|row| &row[block.clone()]).map(|x| x.abs());
            let is_small = magnitudes().all(|x| x < FLOOR) && magnitudes().any(|x| x > 0.0);
            if is_small {
                band.chunks_mut(cols)
                    .flat_map(|row| &mut row[block.clone()])
                    .for_each(|x| *x *= LIFT);
            }
            lifts.push(if is_small { LIFT } else { 1.0 });
        }
    }
    lifts
}

struct Job<'a> {
    call: Quantize<'a>,
    format: Format,
    shape: [usize; 2],
}

impl Job<'_> {
    fn run<Value: Element + Default, Scale: Element + Default, const SIZE: usize>(
        &self,
        value_byte: impl Fn(Value) -> u8,
        scale_bytes: impl Fn(usize, Scale) -> [u8; SIZE],
    ) -> Result<QuantizedWeight> {
        let (format, [rows, cols], stream) = (self.format, self.shape, &Stream::cpu());
        let (value_shape, grid) = (format.value_shape(rows, cols), format.scale_shape(rows, cols));
        let mut values = vec![Value::default(); value_shape.iter().product()];
        let mut scales = vec![Scale::default(); grid.iter().product()];
        let mut zero_points = format.has_zero_points().then(|| vec![0_u8; scales.len()]);
        let value_view = TensorMut::from_slice(&mut values, &value_shape)?;
        let scale_view = TensorMut::from_slice(&mut scales, &grid)?;
        match &mut zero_points {
            Some(bytes) => {
                let bytes = TensorMut::from_slice(bytes, &grid)?;
                self.call.run_with_zero_points(stream, value_view, scale_view, bytes)?
            }
            None => self.call.run(stream, value_view, scale_view)?,
        }
        Ok(QuantizedWeight {
            format,
            shape: self.shape.into(),
            values: values.into_iter().map(value_byte).collect(),
            scales: (scales.into_iter().enumerate())
                .flat_map(|(at, scale)| scale_bytes(at, scale))
                .collect(),
            tensor_scale: None,
            zero_points,
        })
    }
}
