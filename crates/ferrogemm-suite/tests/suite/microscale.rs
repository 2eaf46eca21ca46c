//! Quantizing to the MX formats and NVFP4, and back. The Python tests hold the CPU to independent
//! libraries, and these hold the kernels to the CPU.

use ferrogemm::DType::{self, BF16, E4M3, F16, F32, I32, U8};
use ferrogemm::internals::{Operation, QuantizePacked, WordOrder};
use ferrogemm::{Block, Dequantize, Quantize, ScaleRule, Stream, TensorScale};
use ferrogemm_suite::{
    Array, Coded, Data, Format, Kind, Layout, Placed, Rng, Target, Test, oracle, tests,
};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::KERNELS => quantizes_as_the_cpu_does, packs_scales_as_the_cpu_does;
        Kind::ALL => finds_the_scale_of_each_matrix, dequantizes_every_format;
    ]
}

/// Blocks of every size that the type has, with ties, zeros, infinities and NaN among them.
fn awkward(dtype: DType, shape: &[usize]) -> Array {
    let rng = &mut Rng::with_seed(3);
    let noise = Array::random(F32, shape, Data::Gaussian, rng);
    let (least, span) = if dtype == F16 { (-26, 40) } else { (-140, 266) };
    Array::from_fn(dtype, shape, |index| {
        let [_, row, col] = noise.position(index);
        let exponent = if row % 2 == 0 { (row * 7 + col / 32) as i32 % span + least } else { -1 };
        match rng.u16(..2000) {
            0 => f64::NAN,
            1 => f64::NEG_INFINITY,
            _ if row == 4 => 0.0,
            _ if row % 4 == 1 => (noise.values[index] * 8.0).round() / 4.0,
            _ => noise.values[index] * 2_f64.powi(exponent),
        }
    })
}

fn quantized(
    stream: &Stream,
    x: &Array,
    format: Format,
    rule: ScaleRule,
    layouts: [Layout; 3],
) -> [Array; 2] {
    let (batch, &[rows, cols]) = x.shape.split_last_chunk().unwrap();
    let (scale_type, [_, width]) = format.scales.unwrap();
    let blank = |dtype, cols, layout| {
        Placed::output(stream, &Array::filled(dtype, &[batch, &[rows, cols]].concat(), 2.0), layout)
    };
    let mut values =
        blank(format.values, if format.values == U8 { cols / 2 } else { cols }, layouts[1]);
    let mut scales = blank(scale_type, cols.div_ceil(width), layouts[2]);
    let x = Placed::input(stream, x, layouts[0]);
    let tensor_scale = Array::from_fn(F32, batch, |at| [0.013, 3e-30][at]);
    let tensor_scale = Placed::input(stream, &tensor_scale, Layout::SPACED);
    let quantize = match format {
        Format::NVFP4 => Quantize::new(x.tensor(), Block::Nv).tensor_scale(tensor_scale.tensor()),
        _ => Quantize::new(x.tensor(), Block::Mx).scale_rule(rule),
    };
    quantize.run(stream, values.tensor_mut(), scales.tensor_mut()).unwrap();
    [values.read(), scales.read()]
}

fn quantizes_as_the_cpu_does(target: &Target) {
    let rows = [Layout::PADDED_ROWS; 3];
    let columns = [Layout::PADDED_COLUMNS, Layout::PADDED_ROWS, Layout::COLUMNS];
    let strided = [Layout::ODD_OFFSET, Layout::SPACED, Layout::ROWS];
    let cases: [(_, _, &[usize], _); 9] = [
        (Format::MXFP8, BF16, &[2, 43, 296], rows),
        (Format::MXFP8_E5M2, F32, &[43, 296], rows),
        (Format::MXFP4, F32, &[43, 296], rows),
        (Format::NVFP4, BF16, &[2, 43, 296], rows),
        (Format::MXFP8, BF16, &[2, 136, 144], columns),
        (Format::MXFP4, F16, &[136, 144], columns),
        (Format::NVFP4, F32, &[136, 144], columns),
        (Format::MXFP8, F16, &[19, 103], strided),
        (Format::NVFP4, F32, &[2, 19, 262], strided),
    ];
    target.each(cases, |target, &(format, dtype, shape, layouts)| {
        let x = awkward(dtype, shape);
        for rule in [ScaleRule::Floor, ScaleRule::Ceil] {
            let expected = quantized(&Stream::cpu(), &x, format, rule, layouts);
            let found = quantized(&target.stream, &x, format, rule, layouts);
            found[1].assert_equals(&expected[1]);
            found[0].assert_equals(&expected[0]);
        }
    });
}

fn finds_the_scale_of_each_matrix(target: &Target) {
    let cases: [(&[usize], _); 4] = [
        (&[2, 100, 520], Layout::PADDED_ROWS),
        (&[24, 7], Layout::PADDED_COLUMNS),
        (&[3, 5, 33], Layout::ODD_OFFSET),
        (&[2, 0, 8], Layout::ROWS),
    ];
    target.each(cases, |target, &(shape, layout)| {
        let x = awkward(F16, shape);
        let (batch, &[rows, cols]) = shape.split_last_chunk().unwrap();
        let expected = Array::from_fn(F32, batch, |matrix| {
            let values = x.values[matrix * rows * cols..][..rows * cols].iter();
            let amax = values
                .filter(|value| value.is_finite())
                .fold(0.0, |amax, value| value.abs().max(amax));
            (amax / 2688.0).max(2_f64.powi(-117))
        });
        let x = Placed::input(&target.stream, &x, layout);
        let mut out = Placed::blank(&target.stream, F32, batch, Layout::SPACED);
        TensorScale::new(x.tensor()).run(&target.stream, out.tensor_mut()).unwrap();
        out.read().assert_equals(&expected);
    });
}

fn dequantizes_every_format(target: &Target) {
    let cases = [
        (Format::MXFP4, F32, Layout::PADDED_ROWS),
        (Format::NVFP4, BF16, Layout::PADDED_ROWS),
        (Format::MXFP8, BF16, Layout::PADDED_ROWS),
        (Format::MXFP8_E5M2, F16, Layout::ODD_OFFSET),
        (Format::new(U8, I32, [1, 32]), F32, Layout::COLUMNS),
        (Format::new(E4M3, F32, [32, 32]), F32, Layout::PADDED_ROWS),
    ];
    target.each(cases, |target, &(format, dtype, layout)| {
        let (stream, shape) = (&target.stream, [2, 37, 296]);
        let mut coded = Coded::random(format, &shape, &mut Rng::with_seed(0));
        let extremes = [f64::NAN, 2_f64.powi(-127), 2_f64.powi(127)];
        let count = if format == Format::NVFP4 { 1 } else { extremes.len() };
        coded.scales.as_mut().unwrap().values[5..][..count].copy_from_slice(&extremes[..count]);
        let placed = coded.place(stream, [layout; 2]);
        let expected = oracle::dequantize(&coded.numbers(), dtype);
        let mut out = Placed::blank(stream, dtype, &shape, layout);
        Dequantize::new(placed.operand()).run(stream, out.tensor_mut()).unwrap();
        out.read().assert_equals(&expected);
        let mut out = Placed::blank(stream, dtype, &shape, layout);
        Dequantize::new(placed.operand().t()).run(stream, out.tensor_mut().t()).unwrap();
        out.read().assert_equals(&expected);
    });
}

fn packs_scales_as_the_cpu_does(target: &Target) {
    let cases = [
        (&[133, 3, 96][..], [Layout::ROWS, Layout::ROWS, Layout::PADDED_COLUMNS]),
        (&[5, 2, 288], [Layout::SPACED, Layout::ODD_OFFSET, Layout::SPACED]),
        (&[136, 144], [Layout::COLUMNS, Layout::ROWS, Layout::ROWS]),
        (&[3, 1, 37], [Layout::ROWS; 3]),
    ];
    for (shape, layouts) in cases {
        let x = awkward(BF16, shape);
        for order in [WordOrder::Rows, WordOrder::Tiles] {
            let [found, expected] = [&target.stream, &Stream::cpu()].map(|stream| {
                let x = Placed::input(stream, &x, layouts[0]);
                let quantize = QuantizePacked::new(x.tensor(), order);
                let [mut values, mut words] = quantize.outputs().unwrap().map(|output| {
                    let layout = layouts[if output.dtype == I32 { 2 } else { 1 }];
                    Placed::output(stream, &Array::filled(output.dtype, &output.shape, 2.0), layout)
                });
                quantize.run(stream, values.tensor_mut(), words.tensor_mut()).unwrap();
                [values.read(), words.read()]
            });
            found.iter().zip(&expected).for_each(|(found, cpu)| found.assert_equals(cpu));
        }
    }
}
