//! Quantizing and dequantizing, which must give the oracle's bits on every device.

use ferrogemm::DType::{self, BF16, E4M3, F16, F32};
use ferrogemm::{Block, Dequantize, Gemm, Operand, Quantize};
use ferrogemm_suite::oracle::{self, Expected};
use ferrogemm_suite::{
    Array, Data, Factor, Kind, Layout, Placed, PlacedFactor, Rng, Scaling, Target, Test, tests,
};

use crate::FLOATS;

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => aligned_rows, transposed_views, random_shapes_and_strides, long_rows,
        extreme_values, ties_round_to_even, empty_tensors, dequantizes_every_code,
        dequantizes_whole_axes, feeds_a_weight_gradient]
}

pub const BLOCKS: [Block; 4] = [Block::PerToken, Block::PerChannel, Block::PerBlock, Block::PerRow];

#[derive(Clone, Debug)]
struct Case {
    dtype: DType,
    shape: Vec<usize>,
    block: Block,
    power_of_two: bool,
    /// Of `x`, the values and the scales.
    layouts: [Layout; 3],
}

impl Case {
    fn new(dtype: DType, shape: &[usize], block: Block) -> Self {
        let layouts = [Layout::PADDED_ROWS; 3];
        Self { dtype, shape: shape.to_vec(), block, power_of_two: false, layouts }
    }

    /// Gaussian values whose size changes from row to row and from column to column.
    fn data(&self) -> Array {
        let noise = Array::random(F32, &self.shape, Data::Gaussian, &mut Rng::with_seed(1));
        Array::from_fn(self.dtype, &self.shape, |index| {
            let [batch, row, col] = noise.position(index);
            noise.values[index] * 1.3_f64.powi(((batch + row * 3) % 11 + col % 13) as i32 - 12)
        })
    }

    fn check(target: &Target, case: &Self) {
        case.round_trip(target, &case.data());
    }

    fn round_trip(&self, target: &Target, x: &Array) {
        let (stream, [x_layout, layout, scale_layout]) = (&target.stream, self.layouts);
        let expected = oracle::quantize(x, self.block, self.power_of_two);
        let expected_scales = expected.scales.as_ref().unwrap();
        let mut values = Placed::output(stream, &Array::filled(E4M3, &x.shape, 3.0), layout);
        let stale_scales = Array::filled(F32, &expected_scales.shape, -1.0);
        let mut scales = Placed::output(stream, &stale_scales, scale_layout);
        let placed_x = Placed::input(stream, x, x_layout);
        Quantize::new(placed_x.tensor(), self.block)
            .power_of_two_scales(self.power_of_two)
            .run(stream, values.tensor_mut(), scales.tensor_mut())
            .unwrap();
        scales.read().assert_equals(expected_scales);
        values.read().assert_equals(&expected.values);

        let operand = Operand::scaled(values.tensor(), scales.tensor());
        check_dequantize(target, operand, &expected, x.dtype, x_layout);
    }
}

fn check_dequantize(
    target: &Target,
    operand: Operand<'_>,
    factor: &Factor,
    dtype: DType,
    layout: Layout,
) {
    let mut out = Placed::blank(&target.stream, dtype, &factor.values.shape, layout);
    Dequantize::new(operand).run(&target.stream, out.tensor_mut()).unwrap();
    out.read().assert_equals(&oracle::dequantize(factor, dtype));
}

fn aligned_rows(target: &Target) {
    let cases = FLOATS.into_iter().flat_map(|dtype| {
        BLOCKS.map(|block| {
            let case = Case::new(dtype, &[2, 139, 264], block);
            [Case { power_of_two: true, ..case.clone() }, case]
        })
    });
    target.each(cases.flatten(), Case::check);
}

fn transposed_views(target: &Target) {
    let (rows, columns) = (Layout::PADDED_ROWS, Layout::PADDED_COLUMNS);
    let layouts = [[rows, columns, columns], [columns, rows, rows], [columns; 3]];
    let cases = BLOCKS.map(|block| {
        layouts.map(|layouts| Case { layouts, ..Case::new(BF16, &[2, 272, 144], block) })
    });
    target.each(cases.into_iter().flatten(), Case::check);
}

fn random_shapes_and_strides(target: &Target) {
    let count = if target.kind == Kind::Cpu { 96 } else { 16 };
    let cases = (0..count).map(|seed| {
        let rng = &mut Rng::with_seed(seed as u64);
        let [rows, cols] = [(); 2]
            .map(|()| [1, 8 * rng.usize(1..36), rng.usize(1..290)][rng.usize(..5).div_ceil(2)]);
        let shape = &[rng.usize(1..=3), rows, cols][rng.usize(..2)..];
        Case {
            power_of_two: rng.bool(),
            layouts: [(); 3].map(|()| Layout::random(rng)),
            ..Case::new(FLOATS[rng.usize(..3)], shape, BLOCKS[seed % 4])
        }
    });
    target.each(cases, Case::check);
}

fn long_rows(target: &Target) {
    target.each([4096, 9000, 9001].map(|n| Case::new(BF16, &[3, n], Block::PerRow)), Case::check);
}

/// Blocks of zeros and of subnormals, and blocks with the largest value, an infinity or a NaN.
fn extreme_values(target: &Target) {
    let formats = [(BF16, 1e-40, 3.38e38), (F16, 1e-7, 65504.0), (F32, 1e-44, f32::MAX.into())];
    let cases = formats.into_iter().flat_map(|format| BLOCKS.map(|block| (format, block)));
    target.each(cases, |target, &((dtype, tiny, huge), block)| {
        let mut case = Case::new(dtype, &[6, 130, 136], block);
        let ordinary = case.data();
        let x = Array::from_fn(dtype, &case.shape, |index| match ordinary.position(index) {
            [0, ..] => 0.0,
            [1, ..] => tiny,
            [2, 5, 131] => -huge,
            [3, 129, 7] => f64::INFINITY,
            [4, 77, 77] => f64::NEG_INFINITY,
            [5, 100, 127] => f64::NAN,
            _ => ordinary.values[index],
        });
        for power_of_two in [false, true] {
            case.power_of_two = power_of_two;
            case.round_trip(target, &x);
        }
    });
}

/// Every row holds 448, so its scale is one, and steps of a 32nd hit every tie of its binade.
pub fn ties_round_to_even(target: &Target) {
    let case = Case::new(F32, &[20, 64], Block::PerToken);
    let x = Array::from_fn(F32, &case.shape, |index| match (index / 64, index % 64) {
        (_, 0) => 448.0,
        (row, col) => (col as f64 - 32.0) * 2_f64.powi(row as i32 - 16),
    });
    case.round_trip(target, &x);
}

fn empty_tensors(target: &Target) {
    let shapes: [&[usize]; 3] = [&[0, 128], &[5, 0], &[0, 5, 128]];
    let cases = BLOCKS.map(|block| shapes.map(|shape| Case::new(BF16, shape, block)));
    target.each(cases.into_iter().flatten(), Case::check);
}

pub fn dequantizes_every_code(target: &Target) {
    let code = |bits: usize| ferrogemm::E4M3::from_bits(bits as u8).to_f32().into();
    let scales = Array::from_fn(F32, &[2, 1], |row| [0.3, -200.0][row]);
    let factor = Factor { values: Array::from_fn(E4M3, &[2, 128], code), scales: Some(scales) };
    target.each(FLOATS, |target, &dtype| {
        let placed = PlacedFactor::new(&target.stream, &factor, Layout::ROWS, Layout::ROWS);
        check_dequantize(target, placed.operand(), &factor, dtype, Layout::ROWS);
    });
}

fn dequantizes_whole_axes(target: &Target) {
    target.each(
        [&[][..], &[2, 1, 1], &[2, 1, 264], &[2, 2, 1], &[2, 140, 264]],
        |target, shape| {
            let rng = &mut Rng::with_seed(2);
            let mut factor =
                Factor::random(E4M3, &[2, 140, 264], Scaling::Row, Data::Gaussian, rng);
            factor.scales = Some(Array::random(F32, shape, Data::Gaussian, rng));
            let placed =
                PlacedFactor::new(&target.stream, &factor, Layout::ROWS, Layout::ODD_OFFSET);
            check_dequantize(target, placed.operand(), &factor, BF16, Layout::ROWS);
        },
    );
}

/// Dependent kernels follow each other with no wait on the host between them.
fn feeds_a_weight_gradient(target: &Target) {
    let (stream, tokens, channels) = (&target.stream, 400, [136, 72]);
    let inputs = channels.map(|cols| Case::new(BF16, &[tokens, cols], Block::PerChannel).data());
    let placed = inputs.each_ref().map(|x| Placed::input(stream, x, Layout::ROWS));
    let mut quantized = channels.map(|cols| PlacedFactor {
        values: Placed::blank(stream, E4M3, &[tokens, cols], Layout::COLUMNS),
        scales: Some(Placed::blank(stream, F32, &[tokens.div_ceil(128), cols], Layout::ROWS)),
    });
    let mut out = Placed::blank(stream, BF16, &channels, Layout::ROWS);
    for (x, PlacedFactor { values, scales }) in placed.iter().zip(&mut quantized) {
        let scales = scales.as_mut().unwrap().tensor_mut();
        Quantize::new(x.tensor(), Block::PerChannel)
            .run(stream, values.tensor_mut(), scales)
            .unwrap();
    }
    let [a, b] = quantized.each_ref().map(PlacedFactor::operand);
    Gemm::new(a.t(), b).run(stream, out.tensor_mut()).unwrap();

    let [a, b] = inputs.map(|x| {
        let transposed = |index: usize| x.row(0, index % tokens)[index / tokens];
        let by_channel = Array::from_fn(BF16, &[x.shape[1], tokens], transposed);
        oracle::quantize(&by_channel, Block::PerToken, false)
    });
    Expected::product(&a, &b, 1.0, |_| 0.0).check(&out.read(), Data::Gaussian);
}
