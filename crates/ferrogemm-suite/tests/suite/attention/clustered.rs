//! Decoding over 16-bit pages with few tiles, for which Hopper has a kernel.

use ferrogemm::DType::{F16, F32};
use ferrogemm::internals::{AttentionTiling, KernelPath};
use ferrogemm_suite::Target;

use super::cache::{Cache, Table};
use super::case::Case;
use super::{streams, stretched};

/// Rows go round a cluster's blocks, and a block's steps round its stages.
pub fn clusters_of_each_size(target: &Target) {
    if target.path() != Some(KernelPath::Hopper) {
        return;
    }
    let plain = |heads| Case::paged(128, heads, Cache::new(16, Table::Dense));
    let with_options = |heads| Case {
        dtype: F16,
        window: Some(300),
        soft_cap: Some(2.5),
        sinks: Some(F32),
        ..Case::paged(64, heads, Cache::new(3, Table::Csr))
    };
    let cases = [
        plain([1, 1]).decoding(1, &[530, 0]),
        plain([4, 1]).decoding(4, &[290, 2]),
        with_options([3, 1]).decoding(3, &[470, 17]),
        with_options([10, 2]).decoding(1, &[65]),
    ];
    target.each(stretched(target, cases), |target, case| {
        let mut tilings = AttentionTiling::all(false, case.head_size as u32);
        let forced = Case { tiling: tilings.find(AttentionTiling::is_clustered), ..case.clone() };
        let limits = [None, Some(8), Some(4), Some(1)];
        forced.check(limits.into_iter().flat_map(|limit| streams(target, limit).take(1)));
    });
}
