//! GQA over a paged cache.

use ferrogemm::DType::{BF16, F16, F32, I32, I64};
use ferrogemm_suite::{Layout, Target};

use super::cache::{Cache, Stored, Table};
use super::case::Case;
use super::{check, streams, stretched};

/// Decoding, speculation and a chunk of prefill, between sequences that lack queries, keys or both.
const MIXED: &[[usize; 2]] =
    &[[0, 0], [1, 130], [0, 9], [3, 66], [2, 0], [35, 150], [5, 2], [0, 0]];

pub fn paged_layouts(target: &Target) {
    let caches = [
        (16, Table::Dense, I32, false, false),
        (1, Table::CsrOfFullPages, I32, false, true),
        (3, Table::Csr, I64, true, false),
        (64, Table::Dense, I64, true, true),
        (256, Table::Csr, I32, false, false),
        (16, Table::CsrOfFullPages, I64, true, true),
        (1, Table::Dense, I32, true, false),
    ];
    let cases = caches.map(|(size, table, index_type, heads_first, is_joined)| {
        let cache = Cache { index_type, heads_first, is_joined, ..Cache::new(size, table) };
        let step = if table == Table::CsrOfFullPages { size } else { 1 };
        let keys = [1, 0, 270, 64].map(|keys: usize| keys.next_multiple_of(step));
        Case::paged(128, [8, 2], cache).decoding(1, &keys)
    });
    target.each(stretched(target, cases), check);
}

pub fn paged_groups_and_phases(target: &Target) {
    let base = |heads| Case::paged(128, heads, Cache::new(16, Table::Dense));
    let cases = [
        base([1, 1]).decoding(1, &[5]),
        base([3, 3]).decoding(1, &[129, 31]),
        base([10, 2]).decoding(3, &[130, 2, 0]),
        base([16, 1]).decoding(4, &[128, 257]),
        base([16, 1]).decoding(5, &[131, 5]),
        base([5, 1]).decoding(60, &[60]),
        base([1, 1]).decoding(140, &[270]),
        base([8, 2]).mixing(MIXED),
        base([4, 1]).mixing(&[[1, 140], [0, 3], [2, 0], [4, 65]]),
        Case { causal: None, lse_base2: true, ..base([5, 1]).mixing(MIXED) },
        Case { scale: Some(0.0), ..base([4, 1]).decoding(2, &[70]) },
        base([4, 1]).decoding(1, &[0, 0]),
        base([4, 1]).decoding(0, &[7]),
        base([4, 1]).decoding(1, &[]),
        base([4, 1]).mixing(&[]),
    ];
    target.each_or_half(stretched(target, cases), check);
}

pub fn paged_fp8(target: &Target) {
    let fp8 = |size, table| Cache { stored: Stored::Fp8, ..Cache::new(size, table) };
    let apart = Cache { heads_first: true, is_joined: false, ..fp8(3, Table::Csr) };
    let cases = [
        Case::paged(128, [8, 2], fp8(16, Table::Dense)).decoding(1, &[200, 0, 17]),
        Case { sinks: Some(F32), ..Case::paged(128, [10, 2], apart).decoding(3, &[131, 2]) },
    ];
    target.each(stretched(target, cases), check);
}

/// Each with some other option.
pub fn paged_head_sizes(target: &Target) {
    let cache = Cache::new(16, Table::Csr);
    let fp8 = Cache { stored: Stored::Fp8, ..cache };
    let cases = [
        Case { dtype: F16, scale: Some(-0.1), ..Case::paged(96, [4, 2], fp8).mixing(MIXED) },
        Case { soft_cap: Some(1.5), ..Case::paged(192, [8, 2], cache).decoding(2, &[140, 33]) },
        Case { window: Some(70), ..Case::paged(256, [2, 1], cache).mixing(MIXED) },
    ];
    target.each(stretched(target, cases), check);
}

/// The keys before a window are NaN, and the numbers of their pages are junk.
pub fn paged_windows_and_sinks(target: &Target) {
    let base = |window, size, table| {
        let case = Case::paged(64, [4, 1], Cache::new(size, table));
        Case { dtype: F16, window: Some(window), ..case }
    };
    let sunk = Case { sinks: Some(BF16), ..Case::paged(128, [8, 2], Cache::new(16, Table::Csr)) };
    let cases = [
        base(128, 16, Table::Dense).decoding(1, &[300, 128, 129, 256, 5, 0]),
        base(1, 3, Table::Csr).decoding(4, &[130, 2]),
        base(37, 256, Table::Dense).mixing(&[[9, 290], [1, 165], [0, 50]]),
        Case { sinks: Some(F32), ..base(200, 1, Table::CsrOfFullPages).decoding(2, &[450, 0]) },
        sunk.decoding(1, &[0, 300, 1]),
        sunk.decoding(2, &[0]),
        Case { lse_base2: true, ..sunk.mixing(MIXED) },
    ];
    target.each_or_half(stretched(target, cases), check);
}

/// All tiles of a split sequence start where the first one's window does, so a later tile's first
/// keys come in a later step, and are followed by some that TMA fetches.
pub fn windows_start_inside_split_tiles(target: &Target) {
    let paged = Case::paged(64, [1, 1], Cache::new(16, Table::Dense));
    let case = Case { dtype: F16, window: Some(1000), ..paged };
    case.decoding(512, &[2100]).check(streams(target, Some(3)).take(1));
}

/// A cap multiplies the error of its tanh.
pub fn caps_of_any_size(target: &Target) {
    let case = Case { dtype: F16, ..Case::paged(64, [4, 1], Cache::new(16, Table::Dense)) };
    let capped = |cap| Case { soft_cap: Some(cap), ..case.decoding(1, &[60]) };
    target.each([0.01, 8.0, 1e3, 1e6, 1e9, 3e38].map(capped), check);
}

/// Of the queries, the tables and the outputs.
pub fn paged_strides(target: &Target) {
    let layouts = [
        [Layout { interleaved: true, ..Layout::PADDED_ROWS }; 4],
        [Layout::ODD_OFFSET, Layout::COLUMNS, Layout::SPACED, Layout::COLUMNS],
        [Layout::COLUMNS, Layout::SPACED, Layout::ODD_OFFSET, Layout::ODD_OFFSET],
    ];
    let cases = layouts.map(|layouts| {
        let gqa = |table| Case::paged(128, [6, 2], Cache::new(16, table));
        let apart = Cache { is_joined: false, ..Cache::new(16, Table::Dense) };
        let sparse = Cache::new(16, Table::Indices { has_counts: true });
        [
            gqa(Table::Dense).decoding(2, &[140, 3]),
            gqa(Table::Csr).mixing(&[[3, 20], [1, 40]]),
            Case::latent(8, apart).decoding(2, &[70, 3]),
            Case::latent(8, sparse).decoding(1, &[20, 9]),
        ]
        .map(|case| Case { layouts, ..case })
    });
    target.each_or_half(cases.concat(), check);
}
