//! The TF32 projection with sums of squares.

use ferrogemm::DType::{BF16, F32};
use ferrogemm::PrenormGemm;
use ferrogemm_suite::oracle::Expected;
use ferrogemm_suite::{Array, Data, Factor, Kind, Layout, Placed, Rng, Target, Test, tests};

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => every_share_is_exact, b_is_rounded_to_nearest]
}

/// The products and the sums of squares, with every tensor in `layout`.
fn run(target: &Target, a: &Array, b: &Array, splits: Option<usize>, layout: Layout) -> [Array; 2] {
    let (stream, m, n) = (&target.stream, a.shape[0], b.shape[0]);
    let blank =
        |tail: &[usize]| Placed::blank(stream, F32, &[splits.as_slice(), tail].concat(), layout);
    let (mut out, mut squares) = (blank(&[m, n]), blank(&[m]));
    let [a, b] = [a, b].map(|array| Placed::input(stream, array, layout));
    let gemm = PrenormGemm::new(a.tensor(), b.tensor().t());
    let gemm = splits.map_or(gemm, |splits| gemm.num_splits(splits));
    gemm.run(stream, out.tensor_mut(), squares.tensor_mut()).unwrap();
    [out.read(), squares.read()]
}

fn every_share_is_exact(target: &Target) {
    let cases = [
        // In pieces, with more tiles than the simulator has multiprocessors.
        ([137, 24, 8264], None, Layout::PADDED_ROWS),
        ([13, 24, 4200], Some(2), Layout::ROWS),
        ([270, 9, 720], Some(5), Layout::ROWS),
        ([1, 1, 2100], None, Layout::ODD_OFFSET),
        ([70, 61, 103], Some(3), Layout::COLUMNS),
        ([5, 130, 2112], None, Layout::SPACED),
        ([3, 0, 2112], Some(1), Layout::ROWS),
        ([3, 8, 0], None, Layout::ROWS),
        ([0, 8, 64], None, Layout::ROWS),
    ];
    check_shares(target, &cases);
}

/// Each case has M, N and K, the splits and the layout of every tensor.
pub fn check_shares(target: &Target, cases: &[([usize; 3], Option<usize>, Layout)]) {
    target.each(cases, |target, &&([m, n, k], splits, layout)| {
        let rng = &mut Rng::with_seed(0);
        let a = Array::random(BF16, &[m, k], Data::Exact, rng);
        let b = Array::random(F32, &[n, k], Data::Exact, rng);
        let [out, squares] = run(target, &a, &b, splits, layout);

        // Steps of 64 are counted out to the splits in turn, and each takes its own in one run.
        let count = splits.unwrap_or(1);
        let mut owners: Vec<_> = (0..k.div_ceil(64)).map(|step| step % count).collect();
        owners.sort_unstable();
        let dot = |split: usize, left: &[f64], right: &[f64]| {
            (0..k).filter(|at| owners[at / 64] == split).map(|at| left[at] * right[at]).sum()
        };
        out.assert_equals(&Array::from_fn(F32, &out.shape, |index| {
            let [split, row, col] = out.position(index);
            dot(split, a.row(0, row), b.row(0, col))
        }));
        squares.assert_equals(&Array::from_fn(F32, &squares.shape, |index| {
            dot(index / m, a.row(0, index % m), a.row(0, index % m))
        }));
    });
}

pub fn b_is_rounded_to_nearest(target: &Target) {
    let rng = &mut Rng::with_seed(0);
    let a = Array::random(BF16, &[20, 2304], Data::Gaussian, rng);
    let mut b = Array::random(F32, &[24, 2304], Data::Gaussian, rng);
    // One row is all ties, half of which go down.
    (0..2304).for_each(|k| b.values[k] = 1.0 + (k % 1024) as f64 / 1024.0 + 1.0 / 2048.0);
    let rounded = Array::from_fn(F32, &b.shape, |index| {
        let step = (b.values[index].abs().log2().floor() - 10.0).exp2();
        (b.values[index] / step).round_ties_even() * step
    });
    let [out, _] = run(target, &a, &b, None, Layout::ROWS);
    let [a, rounded] = [a, rounded].map(|values| Factor { values, scales: None });
    Expected::product(&a, &rounded, 1.0, |_| 0.0).check(&out, Data::Gaussian);
}
