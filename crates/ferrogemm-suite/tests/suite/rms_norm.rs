//! RMSNorm against float64.

use ferrogemm::DType::{self, BF16, F16, F32, I32};
use ferrogemm::{RmsNorm, TensorMut};
use ferrogemm_suite::{Array, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::faults::assert_blames;

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => rows_match_float64, bits_depend_on_the_row_alone, four_leading_axes,
            outputs_may_replace_inputs, bad_norms_are_refused;
    ]
}

const EPS: f32 = 0.01;

fn random(dtype: DType, shape: &[usize], seed: u64) -> Array {
    let mut rng = Rng::with_seed(seed);
    Array::from_fn(dtype, shape, |_| rng.f64() * 4.0 - 1.5)
}

/// Within one rounding, and FP32's own error.
fn assert_normalized(found: &Array, x: &Array, weight: &Array, offset: f32) {
    let width = weight.values.len();
    let half_step = match x.dtype {
        BF16 => 0.5_f64.powi(8),
        F16 => 0.5_f64.powi(11),
        _ => 0.0,
    };
    for (found, row) in found.values.chunks(width.max(1)).zip(x.values.chunks(width.max(1))) {
        let mean = row.iter().map(|x| x * x).sum::<f64>() / width as f64;
        for ((found, x), weight) in found.iter().zip(row).zip(&weight.values) {
            let exact = x / (mean + f64::from(EPS)).sqrt() * (f64::from(offset) + weight);
            let bound = exact.abs() * (half_step + 2e-6) + 3e-8;
            assert!((found - exact).abs() <= bound, "{found} is not {exact}");
        }
    }
}

fn sum_of(x: &Array, residual: &Array) -> Array {
    Array::from_fn(x.dtype, &x.shape, |at| x.values[at] + residual.values[at])
}

fn rows_match_float64(target: &Target) {
    let interleaved = Layout { interleaved: true, ..Layout::ROWS };
    let cases: [(&[usize], _, _, _); 12] = [
        (&[0, 64], [BF16, BF16], Layout::ROWS, false),
        (&[3, 0], [BF16, BF16], Layout::ROWS, true),
        (&[131, 1], [F32, F16], Layout::ROWS, false),
        (&[64], [F16, F16], Layout::ROWS, false),
        (&[3, 7, 128], [BF16, BF16], interleaved, false),
        (&[2, 5, 77], [F16, BF16], Layout::COLUMNS, true),
        (&[5, 576], [BF16, F32], Layout::PADDED_ROWS, false),
        (&[3, 1001], [F32, BF16], Layout::SPACED, false),
        (&[2, 5120], [BF16, BF16], Layout::ROWS, true),
        (&[2, 16384], [BF16, BF16], Layout::ROWS, false),
        (&[2, 16391], [F16, F32], Layout::ODD_OFFSET, true),
        (&[2, 20000], [F32, F32], Layout::ROWS, false),
    ];
    target.each(cases, |target, &(shape, [dtype, weight_type], layout, adds)| {
        let stream = &target.stream;
        let x = Placed::input(stream, &random(dtype, shape, 1), layout);
        let weight = random(weight_type, &shape[shape.len() - 1..], 2);
        let weight = Placed::input(stream, &weight, layout);
        let mut out = Placed::blank(stream, dtype, shape, Layout::ROWS);
        let norm = RmsNorm::new(x.tensor(), weight.tensor(), EPS);
        if !adds {
            norm.run(stream, out.tensor_mut()).unwrap();
            return assert_normalized(&out.read(), &x.initial, &weight.initial, 0.0);
        }
        let residual = Placed::input(stream, &random(dtype, shape, 3), Layout::PADDED_ROWS);
        let mut sum = Placed::blank(stream, dtype, shape, layout);
        norm.offset(1.0)
            .run_with_residual(stream, residual.tensor(), out.tensor_mut(), sum.tensor_mut())
            .unwrap();
        sum.read().assert_equals(&sum_of(&x.initial, &residual.initial));
        assert_normalized(&out.read(), &sum.read(), &weight.initial, 1.0);
    });
}

fn bits_depend_on_the_row_alone(target: &Target) {
    target.each([64, 1000], |target, &width| {
        let stream = &target.stream;
        let weight = Placed::input(stream, &random(F32, &[width], 2), Layout::ROWS);
        let row = random(F32, &[width], 1);
        let last_of = |rows: usize, layout| {
            let among_nan =
                |at| if at / width == rows - 1 { row.values[at % width] } else { f64::NAN };
            let x = Placed::input(stream, &Array::from_fn(F32, &[rows, width], among_nan), layout);
            let mut out = Placed::blank(stream, F32, &[rows, width], layout);
            RmsNorm::new(x.tensor(), weight.tensor(), EPS).run(stream, out.tensor_mut()).unwrap();
            out.read().row(0, rows - 1).to_vec()
        };
        assert_eq!(last_of(1, Layout::ROWS), last_of(19, Layout::ROWS));
        assert_eq!(last_of(1, Layout::ROWS), last_of(3, Layout::ODD_OFFSET));
    });
}

fn four_leading_axes(target: &Target) {
    let stream = &target.stream;
    let x = Placed::input(stream, &random(BF16, &[120, 128], 1), Layout::ROWS);
    let weight = Placed::input(stream, &random(BF16, &[128], 2), Layout::ROWS);
    let mut out = Placed::blank(stream, BF16, &[120, 128], Layout::ROWS);
    let (shape, strides) = ([2, 3, 4, 5, 128], [128, 256, 768, 3072, 1]);
    RmsNorm::new(x.tensor().as_strided(0, &shape, &strides).unwrap(), weight.tensor(), EPS)
        .run(stream, out.tensor_mut().as_strided(0, &shape, &strides).unwrap())
        .unwrap();
    assert_normalized(&out.read(), &x.initial, &weight.initial, 0.0);
}

fn outputs_may_replace_inputs(target: &Target) {
    target.each([5120, 16391], |target, &width| {
        let stream = &target.stream;
        let [x, residual] = [1, 3]
            .map(|seed| Placed::output(stream, &random(F16, &[2, width], seed), Layout::ROWS));
        let weight = Placed::input(stream, &random(F32, &[width], 2), Layout::ROWS);
        // SAFETY: the memory is writable, and the operation allows this overlap.
        let [out, sum] =
            [&x, &residual].map(|it| unsafe { TensorMut::assume_writable(it.tensor()) });
        let norm = RmsNorm::new(x.tensor(), weight.tensor(), EPS);
        norm.run_with_residual(stream, residual.tensor(), out, sum).unwrap();
        residual.read().assert_equals(&sum_of(&x.initial, &residual.initial));
        assert_normalized(&x.read(), &residual.read(), &weight.initial, 0.0);
    });
}

fn bad_norms_are_refused(target: &Target) {
    let stream = &target.stream;
    let blank = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (x, weight, integers) = (blank(F32, &[4, 4]), blank(F32, &[4]), blank(I32, &[4]));
    let (mut out, mut sum) = (blank(F32, &[4, 4]), blank(F32, &[4, 4]));
    let (x, weight) = (x.tensor(), weight.tensor());
    let norm = RmsNorm::new(x, weight, EPS);
    for (name, norm) in [
        ("x", RmsNorm::new(integers.tensor(), weight, EPS)),
        ("x", RmsNorm::new(x.as_strided(0, &[], &[]).unwrap(), weight, EPS)),
        ("weight", RmsNorm::new(x, x, EPS)),
        ("weight", RmsNorm::new(x, integers.tensor(), EPS)),
        ("eps", RmsNorm::new(x, weight, -1.0)),
        ("eps", RmsNorm::new(x, weight, f32::NAN)),
        ("offset", norm.offset(f32::INFINITY)),
        ("out", RmsNorm::new(weight, weight, EPS)),
    ] {
        assert_blames(norm.run(stream, out.tensor_mut()), name);
    }
    let mut halves = blank(F16, &[4, 4]);
    assert_blames(norm.run(stream, halves.tensor_mut()), "out");
    for residual in [weight, halves.tensor()] {
        let result = norm.run_with_residual(stream, residual, out.tensor_mut(), sum.tensor_mut());
        assert_blames(result, "residual");
    }
    // SAFETY: the memory is writable, and the calls are refused before it is touched.
    let alias = |view| unsafe { TensorMut::assume_writable(view) };
    assert_blames(norm.run(stream, alias(x.t())), "out");
    assert_blames(norm.run_with_residual(stream, x, alias(x), alias(x)), "sum");
}
