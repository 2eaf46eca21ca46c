//! Dense and batched products, with the planner's own choice of kernel.

use ferrogemm::DType::{BF16, E4M3, F16, F32};
use ferrogemm::Gemm;
use ferrogemm_suite::{
    Addend, Case, Data, Kind, Layout, Placed, Rng, Scaling, Target, Test, tests,
};

use crate::{FLOATS, INPUTS};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => random_shapes_and_strides, ragged_edges, gaussian_data, scale_kinds,
            scale_layouts, operand_layouts, output_types_and_layouts, addends, alpha_and_bias,
            batches, broadcast_views, fast_accumulation, nan_stays_in_its_row_and_column;
        &[Kind::Gpu] => model_sizes;
    ]
}

/// No size is a multiple of a tile, and all rows are aligned.
const RAGGED: [usize; 3] = [144, 208, 272];

fn ragged_edges(target: &Target) {
    let shapes = [[1, 1, 16], [1, 136, 128], [129, 8, 144], [65, 264, 400], [257, 520, 144]];
    let cases = shapes.map(|shape| [E4M3, BF16].map(|input| Case::new(input, shape)));
    target.each_or_half(cases.into_iter().flatten(), Case::check);
}

/// Only scales that are constant along K let it apply. Fourteen bits hold these sums.
fn fast_accumulation(target: &Target) {
    let case = |shape, scalings| Case { scalings, output: F32, ..Case::new(E4M3, shape) };
    let cases = [
        case(RAGGED, [Scaling::Row; 2]),
        case([9, 136, 784], [Scaling::Tensor, Scaling::Row]),
        case(RAGGED, [Scaling::Token, Scaling::Row]),
    ];
    target.each(cases, |target, case| {
        let mut settings = target.stream.settings();
        settings.fast_accumulation = true;
        let inputs = case.generate();
        inputs
            .expected()
            .check(&inputs.place(&target.stream.clone().with_settings(settings)).run(), case.data);
    });
}

fn gaussian_data(target: &Target) {
    let case =
        |input, output| Case { output, data: Data::Gaussian, ..Case::new(input, [70, 136, 4096]) };
    let weight_gradient = Case { scalings: [Scaling::Token; 2], ..case(E4M3, F32) };
    let unblocked = Case { scalings: [Scaling::Row, Scaling::Tensor], ..case(E4M3, F32) };
    let others = [weight_gradient, unblocked, case(BF16, F32), case(F16, F32), case(BF16, BF16)];
    target.each_or_half(
        FLOATS.map(|output| case(E4M3, output)).into_iter().chain(others),
        Case::check,
    );
}

fn scale_kinds(target: &Target) {
    let pairs = Scaling::ALL.into_iter().flat_map(|a| Scaling::ALL.map(|b| [a, b]));
    target.each_or_half(
        pairs.map(|scalings| Case { scalings, ..Case::new(E4M3, RAGGED) }),
        Case::check,
    );
}

fn scale_layouts(target: &Target) {
    let layouts = [Layout::COLUMNS, Layout::PADDED_COLUMNS, Layout::ODD_OFFSET, Layout::SPACED];
    let cases = layouts.map(|layout| {
        [Scaling::Token, Scaling::Block].map(|b| Case {
            scalings: [Scaling::Token, b],
            scale_layouts: [layout; 2],
            ..Case::new(E4M3, RAGGED)
        })
    });
    target.each_or_half(cases.into_iter().flatten(), Case::check);
}

/// NT, NN, TN and TT, then layouts that TMA cannot address.
fn operand_layouts(target: &Target) {
    let (rows, columns) = (Layout::PADDED_ROWS, Layout::PADDED_COLUMNS);
    let odd_columns = Layout { offset: 3, ..columns };
    let pairs = [
        [rows, rows],
        [rows, columns],
        [columns, columns],
        [columns, rows],
        [Layout::ODD_OFFSET, Layout::SPACED],
        [odd_columns, Layout { spacing: 1, ..columns }],
    ];
    let cases = INPUTS.into_iter().flat_map(|input| {
        // The second shape ends inside a vector along every axis.
        let shapes = [RAGGED, [141, 203, 269]];
        shapes.map(|shape| pairs.map(|layouts| Case { layouts, ..Case::new(input, shape) }))
    });
    target.each_or_half(cases.flatten(), Case::check);
}

fn output_types_and_layouts(target: &Target) {
    let layouts = [Layout::PADDED_ROWS, Layout::PADDED_COLUMNS, Layout::ODD_OFFSET, Layout::SPACED];
    let cases = FLOATS.map(|output| {
        layouts.map(|out_layout| Case { output, out_layout, ..Case::new(E4M3, RAGGED) })
    });
    target.each_or_half(cases.into_iter().flatten(), Case::check);
}

fn addends(target: &Target) {
    let cases = [
        (F32, Layout::PADDED_ROWS, Addend::Output),
        (F32, Layout::COLUMNS, Addend::Output),
        (F32, Layout::ODD_OFFSET, Addend::Output),
        (BF16, Layout::PADDED_ROWS, Addend::Output),
        (F16, Layout::ROWS, Addend::Output),
        (BF16, Layout::ROWS, Addend::Separate(BF16, Layout::ROWS)),
        (BF16, Layout::ROWS, Addend::Separate(F32, Layout::COLUMNS)),
        (F32, Layout::COLUMNS, Addend::Separate(F16, Layout::ODD_OFFSET)),
    ];
    let case = |(output, out_layout, addend)| Case {
        output,
        out_layout,
        addend,
        ..Case::new(E4M3, RAGGED)
    };
    target.each_or_half(cases.map(case), Case::check);
}

fn alpha_and_bias(target: &Target) {
    let base = Case { alpha: -1.5, ..Case::new(BF16, RAGGED) };
    let cases = [
        base,
        Case { bias: Some((BF16, Layout::ROWS)), ..base },
        Case { bias: Some((F32, Layout::SPACED)), out_layout: Layout::COLUMNS, ..base },
        Case { bias: Some((F16, Layout::ODD_OFFSET)), addend: Addend::Output, output: F32, ..base },
        Case { bias: Some((BF16, Layout::ROWS)), input: E4M3, m: 5, k: 2048, ..base },
    ];
    target.each_or_half(cases, Case::check);
}

fn batches(target: &Target) {
    let interleaved = Layout { interleaved: true, ..Layout::PADDED_ROWS };
    let cases = [E4M3, BF16].map(|input| {
        let base = Case { batch: Some(3), ..Case::new(input, [80, 144, 272]) };
        [
            base,
            Case { batch: Some(1), ..base },
            Case { shares_b: true, ..base },
            Case { shares_b: true, layouts: [Layout::COLUMNS; 2], ..base },
            Case { layouts: [interleaved; 2], out_layout: interleaved, ..base },
            Case { k: 103, addend: Addend::Separate(F32, interleaved), ..base },
        ]
    });
    target.each_or_half(cases.into_iter().flatten(), Case::check);
}

/// Strides of zero: one row of `a` serves every row, and one row of `c` too.
fn broadcast_views(target: &Target) {
    let [m, n, k] = RAGGED;
    let case = Case { bias: Some((F32, Layout::ROWS)), ..Case::new(BF16, RAGGED) };
    let mut inputs = case.generate();
    inputs.a.values.values = inputs.a.values.row(0, 0).repeat(m);
    let placed = inputs.place(&target.stream);
    let bias = inputs.bias.as_ref().unwrap();
    let row = Placed::input(&target.stream, bias, Layout::ROWS);

    let a = placed.a.values.tensor().as_strided(0, &[m, k], &[0, 1]).unwrap();
    let c = row.tensor().as_strided(0, &[m, n], &[0, 1]).unwrap();
    let mut out = placed.new_output();
    Gemm::new(a, placed.b.operand().t()).c(c).run(&target.stream, out.tensor_mut()).unwrap();
    inputs.expected().check(&out.read(), Data::Exact);
}

fn nan_stays_in_its_row_and_column(target: &Target) {
    let [_, n, k] = RAGGED;
    target.each([E4M3, BF16], |target, &input| {
        let mut inputs = Case::new(input, RAGGED).generate();
        let mut expected = inputs.place(&target.stream).run();
        inputs.a.values.values[130 * k + 271] = f64::NAN;
        inputs.b.values.values[7 * k] = f64::NAN;
        expected.values[130 * n..][..n].fill(f64::NAN);
        expected.values[7..].iter_mut().step_by(n).for_each(|value| *value = f64::NAN);
        inputs.place(&target.stream).run().assert_equals(&expected);
    });
}

fn random_shapes_and_strides(target: &Target) {
    let count = if target.kind == Kind::Cpu { 96 } else { 32 };
    target.each_or_half((0..count).map(random_case), Case::check);
}

fn random_case(seed: u64) -> Case {
    let rng = &mut Rng::with_seed(seed);
    let shape = [300, 300, 700].map(|most: usize| match rng.u8(..4) {
        0 => rng.usize(1..=20),
        1 => rng.usize(1..=most),
        _ => 16 * rng.usize(1..=most / 16),
    });
    let stored = |rng: &mut Rng| (FLOATS[rng.usize(..3)], Layout::random(rng));
    let ((output, out_layout), c, bias) = (stored(rng), stored(rng), stored(rng));
    Case {
        batch: (rng.u8(..4) == 0).then(|| rng.usize(1..=3)),
        shares_b: rng.bool(),
        output,
        out_layout,
        scalings: [(); 2].map(|()| Scaling::ALL[rng.usize(..4)]),
        layouts: [(); 2].map(|()| Layout::random(rng)),
        scale_layouts: [(); 2].map(|()| Layout::random(rng)),
        addend: [Addend::None, Addend::Output, Addend::Separate(c.0, c.1)][rng.usize(..3)],
        bias: rng.bool().then_some(bias),
        alpha: [1.0, -0.5, 3.0][rng.usize(..3)],
        sm_limit: rng.bool().then(|| rng.u32(1..=5)),
        dependent_launch: rng.bool(),
        seed,
        ..Case::new([E4M3, E4M3, BF16, F16][rng.usize(..4)], shape)
    }
}

/// Sizes that fill a whole GPU, where its rounding and its races show.
fn model_sizes(target: &Target) {
    let weight_gradient = Case {
        scalings: [Scaling::Token; 2],
        output: F32,
        addend: Addend::Output,
        ..Case::new(E4M3, [2112, 2048, 2048])
    };
    let cases = [
        Case::new(E4M3, [4096, 2112, 1536]),
        Case::new(E4M3, [64, 2112, 7168]),
        Case::new(E4M3, [1, 7168, 2048]),
        Case { layouts: [Layout::COLUMNS; 2], ..Case::new(E4M3, [2048, 2048, 1024]) },
        Case::new(BF16, [4096, 2112, 1536]),
        Case { output: F32, data: Data::Gaussian, ..Case::new(E4M3, [512, 576, 7168]) },
        weight_gradient,
    ];
    target.each(cases, Case::check);
}
