//! Packing scales as UE8M0.

use ferrogemm::DType::{F32, I32};
use ferrogemm::internals::{Grouping, PackScales};
use ferrogemm_suite::{Array, Kind, Layout, Placed, Rng, Target, Test, tests};

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => exponents_are_kept_or_marked, groups_along_k_start_new_words, each_row_gets_its_blocks_scales]
}

/// Mostly powers of two, among values that the format cannot hold.
fn scales(shape: &[usize]) -> Array {
    let odd = [0.0, -0.0, 0.75, -2.0, f64::NAN, f64::INFINITY, 2_f64.powi(-127), 2_f64.powi(-128)];
    let rng = &mut Rng::with_seed(0);
    Array::from_fn(F32, shape, |_| {
        odd.get(rng.usize(..40)).copied().unwrap_or(2_f64.powi(rng.i32(-126..=127)))
    })
}

fn word(scales: &[f64]) -> f64 {
    let code = |&scale: &f64| match (0..255).find(|&code| 2_f64.powi(code - 127) == scale) {
        Some(code) => code,
        None if scale == 0.0 => 0,
        None => 255,
    };
    scales.iter().rev().fold(0, |word, scale| word << 8 | code(scale)).into()
}

fn check(target: &Target, scales: &Array, grouping: Grouping, entries: &[i32], expected: &Array) {
    let stream = &target.stream;
    let entries = Array::from_fn(I32, &[entries.len()], |index| entries[index].into());
    let entries = Placed::input(stream, &entries, Layout::SPACED);
    for layouts in [[Layout::ROWS, Layout::PADDED_COLUMNS], [Layout::COLUMNS, Layout::SPACED]] {
        let scales = Placed::input(stream, scales, layouts[0]);
        let mut out = Placed::blank(stream, I32, &expected.shape, layouts[1]);
        let pack = PackScales::new(scales.tensor()).grouped(grouping, entries.tensor());
        pack.run(stream, out.tensor_mut()).unwrap();
        out.read().assert_equals(expected);
    }
}

fn exponents_are_kept_or_marked(target: &Target) {
    let scales = scales(&[2, 133, 37]);
    let values = scales.values.chunks(37).flat_map(|row| row.chunks(4).map(word)).collect();
    let mut expected = Array { dtype: I32, shape: vec![2, 133, 10], values };
    check(target, &scales, Grouping::None, &[], &expected);

    for (row, words) in expected.values.chunks_mut(10).enumerate() {
        if matches!(row % 133, 3..32 | 70..96) {
            words.fill(0.0);
        }
    }
    let ends = [-5, 3, 32, 70, i32::MAX, 100];
    check(target, &scales, Grouping::RowEnds { alignment: 32 }, &ends, &expected);
}

fn groups_along_k_start_new_words(target: &Target) {
    // Five scales, none, one, and a group that claims far more than the remaining seven.
    let scales = scales(&[35, 13]);
    let parts = [0..4, 4..5, 5..6, 6..10, 10..13, 0..0];
    let values = (scales.values.chunks(13))
        .flat_map(|row| parts.iter().map(|part| word(&row[part.clone()])))
        .collect();
    let expected = Array { dtype: I32, shape: vec![35, parts.len()], values };
    check(target, &scales, Grouping::KSizes { block: 128 }, &[600, -1, 128, i32::MAX], &expected);
    let ends = Grouping::KEnds { block: 32, alignment: 64 };
    check(target, &scales, ends, &[150, 192, 200, 256 + 7 * 32], &expected);
}

fn each_row_gets_its_blocks_scales(target: &Target) {
    let (stream, rows) = (&target.stream, 261);
    let scales = scales(&[2, 3, 5]);
    let values = (0..2 * rows)
        .flat_map(|row| scales.row(row / rows, row % rows / 128).chunks(4).map(word))
        .collect();
    let expected = Array { dtype: I32, shape: vec![2, rows, 2], values };
    let scales = Placed::input(stream, &scales, Layout::SPACED);
    let mut out = Placed::blank(stream, I32, &expected.shape, Layout::PADDED_COLUMNS);
    let pack = PackScales::new(scales.tensor());
    let error = pack.repeated(32, rows).run(stream, out.tensor_mut()).unwrap_err();
    assert!(error.to_string().starts_with("scales: expected shape [2, 9, 5]"), "{error}");
    pack.repeated(128, rows).run(stream, out.tensor_mut()).unwrap();
    out.read().assert_equals(&expected);
}
