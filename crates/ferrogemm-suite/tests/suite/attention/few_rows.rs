//! GQA over E4M3 with at most 16 rows of tokens and grouped heads, for which Hopper has a kernel.

use ferrogemm::DType::{F16, F32};
use ferrogemm_suite::Target;

use super::cache::{Cache, Stored, Table};
use super::call::MARGIN;
use super::case::Case;
use super::{streams, stretched};

fn fp8(page_size: usize, table: Table) -> Cache {
    Cache { stored: Stored::Fp8, ..Cache::new(page_size, table) }
}

fn plain(heads: [usize; 2]) -> Case {
    Case::paged(128, heads, fp8(16, Table::Dense))
}

fn with_options(heads: [usize; 2], window: usize) -> Case {
    let case = Case::paged(64, heads, fp8(3, Table::Csr));
    Case { dtype: F16, window: Some(window), soft_cap: Some(2.5), sinks: Some(F32), ..case }
}

/// With keys split among blocks, and with one block that takes tile after tile.
fn check_best_path(target: &Target, case: &Case) {
    case.check([None, Some(1)].into_iter().flat_map(|limit| streams(target, limit).take(1)));
}

/// The kernel merges its warps' results eight rows at a time.
pub fn few_rows_of_each_count(target: &Target) {
    let shapes = [([2, 2], 1), ([8, 1], 1), ([3, 1], 3), ([8, 2], 4)];
    let cases = shapes.into_iter().flat_map(|(heads, tokens)| {
        [plain(heads), with_options(heads, 150)].map(|case| case.decoding(tokens, &[270, 0, 17, 2]))
    });
    target.each(stretched(target, cases), check_best_path);
}

/// The loads then run several tiles ahead of the products.
pub fn few_rows_in_many_short_sequences(target: &Target) {
    let keys = Vec::from_iter((0..23).map(|index| [1, 16, 0, 128, 17, 5, 33][index % 7]));
    let cases = [
        Case { sinks: Some(F32), ..plain([4, 1]).decoding(1, &keys) },
        with_options([9, 1], 20).decoding(1, &keys),
    ];
    target.each(stretched(target, cases), check_best_path);
}

/// The host sees only the sum of the tokens, and supposes that each other sequence has one.
pub fn empty_sequences_let_another_exceed_few_rows(target: &Target) {
    let cases = [
        plain([4, 1]).mixing(&[[0, 0], [6, 270], [0, 5], [1, 30]]),
        with_options([10, 2], 40).mixing(&[[0, 9], [0, 0], [0, 0], [0, 1], [7, 140]]),
        // More tokens than a sequence that counts as decoding.
        plain([1, 1]).mixing(&[[0, 0], [0, 3], [18, 140]]),
    ];
    // The tokens in the margins count too.
    let cases = cases.map(|case| case.mixing(&[&case.lengths[..], &[[0, 0]; 2 * MARGIN]].concat()));
    target.each(stretched(target, cases), check_best_path);
}
