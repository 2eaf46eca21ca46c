//! Sample calls of the quantizers.

use super::block_fp8::gpu::QuantizeKernel;
use super::microscale::gpu::MicroscaleKernel;
use super::tensor_scale::gpu::TensorScaleKernel;
use super::{Quantize, QuantizePacked, WordOrder};
use crate::DType::{BF16, E2M1x2, E4M3, E5M2, E8M0, F32};
use crate::sample::{Rig, Sample};
use crate::{Format, Result};

const SHAPE: [usize; 2] = [136, 256];

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::exact("quantize, block FP8", |rig| matrix(rig, Format::FP8_TOKEN, SHAPE)),
    Sample::exact("quantize, MXFP8 and NVFP4", |rig| {
        matrix(rig, Format::MXFP8, SHAPE)?;
        matrix(rig, Format::NVFP4, SHAPE)
    }),
    Sample::exact("quantize, INT4", |rig| {
        matrix(rig, Format::INT4, SHAPE)?;
        matrix(rig, "int4_g32_f16_zp".parse()?, [136, 250])
    }),
    Sample::exact("quantize, packed scales", packed),
    Sample::compiled("quantize, every block", every_block),
];

/// Quantizes a BF16 matrix of any size.
pub(crate) fn matrix(rig: &mut Rig, format: Format, shape: [usize; 2]) -> Result<()> {
    let x = rig.reals(BF16, &shape)?;
    match Quantize::to(x.view(), format) {
        quantize if quantize.finds_tensor_scale() || format.has_zero_points() => {
            rig.run::<3>(&quantize).map(drop)
        }
        quantize => rig.run::<2>(&quantize).map(drop),
    }
}

/// Three bytes of a word are as many as the results hold exactly.
fn packed(rig: &mut Rig) -> Result<()> {
    let x = rig.reals(BF16, &[136, 3, 32])?;
    [WordOrder::Rows, WordOrder::Tiles]
        .into_iter()
        .try_for_each(|order| rig.run(&QuantizePacked::new(x.view(), order)).map(drop))
}

fn every_block(rig: &mut Rig) -> Result<()> {
    for format in [Format::FP8_TOKEN, Format::FP8_CHANNEL, Format::FP8_BLOCK, Format::FP8_ROW] {
        rig.load([(BF16, true), (F32, true), (F32, false)].map(|(input, vectors)| {
            QuantizeKernel {
                input,
                format,
                vector_loads: vectors,
                vector_stores: vectors,
                transposed_stores: vectors && format == Format::FP8_CHANNEL,
            }
        }))?;
    }
    let microscaled =
        [(F32, E5M2, E8M0, false), (BF16, E2M1x2, E4M3, false), (BF16, E2M1x2, E4M3, true)];
    rig.load(microscaled.map(|(input, values, scales, transposes)| MicroscaleKernel {
        input,
        values,
        scales,
        vectors: true,
        transposes,
        word_order: None,
    }))?;
    rig.load([TensorScaleKernel { input: F32, vectors: true }])
}
