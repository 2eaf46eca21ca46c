//! MLA, over pages and over chosen keys.

use ferrogemm::DType::{F16, F32, I64};
use ferrogemm_suite::Target;

use super::cache::{Cache, Stored, Table};
use super::case::Case;
use super::{check, stretched};

pub fn latent_heads_and_phases(target: &Target) {
    let joined = Cache::new(64, Table::Dense);
    let apart = Cache { is_joined: false, ..Cache::new(1, Table::CsrOfFullPages) };
    let odd = Cache { heads_first: true, index_type: I64, ..Cache::new(3, Table::Csr) };
    let cases = [
        Case::latent(8, joined).decoding(1, &[5]),
        Case::latent(16, apart).decoding(1, &[130, 0, 64]),
        Case::latent(24, odd).decoding(2, &[65, 1]),
        Case::latent(64, joined).decoding(1, &[70]),
        Case { lse_base2: true, ..Case::latent(128, joined).decoding(1, &[97, 3]) },
        Case::latent(8, apart).decoding(20, &[40]),
        Case::latent(24, odd).mixing(&[[0, 0], [1, 66], [0, 5], [6, 35], [2, 0]]),
        Case { causal: None, sinks: Some(F32), ..Case::latent(8, joined).decoding(3, &[33, 0]) },
    ];
    target.each(stretched(target, cases), check);
}

pub fn latent_formats(target: &Target) {
    let fp8 = Cache { stored: Stored::Fp8, ..Cache::new(16, Table::Csr) };
    let scaled = Cache { stored: Stored::ScaledFp8, ..Cache::new(64, Table::Dense) };
    let odd = Cache { is_joined: false, heads_first: true, page_size: 3, ..scaled };
    let cases = [
        Case { dtype: F16, ..Case::latent(16, fp8).decoding(1, &[130, 0, 7]) },
        Case {
            dtype: F16,
            ..Case::latent(8, Cache { is_joined: false, ..fp8 }).decoding(5, &[66])
        },
        Case::latent(16, scaled).decoding(1, &[130, 0, 7]),
        Case::latent(8, odd).decoding(5, &[66]),
    ];
    target.each(stretched(target, cases), check);
}

/// At most 16 rows over E4M3 have a kernel of their own.
pub fn few_latent_rows(target: &Target) {
    let cache = |size, table| Cache { stored: Stored::Fp8, ..Cache::new(size, table) };
    let apart = Cache { is_joined: false, ..cache(3, Table::Csr) };
    let options = Case { window: Some(70), soft_cap: Some(2.5), ..Case::latent(8, apart) };
    let cases = [
        Case::latent(16, cache(64, Table::Dense)).decoding(1, &[700, 0, 64, 65, 1]),
        Case::latent(16, cache(1, Table::CsrOfFullPages)).decoding(1, &Vec::from_iter(1..20)),
        Case { sinks: Some(F32), ..Case::latent(8, apart).decoding(2, &[129, 1, 0]) },
        Case { causal: None, ..Case::latent(5, apart).decoding(3, &[200]) },
        options.decoding(2, &[300, 70, 71, 5]),
    ];
    target.each(stretched(target, cases), check);
}

/// Absent keys lie anywhere, as -1 and as other slots outside the cache, and some keys repeat.
pub fn sparse_indices(target: &Target) {
    let cache = |size, has_counts| Cache::new(size, Table::Indices { has_counts });
    let scaled = |cache| Cache { stored: Stored::ScaledFp8, ..cache };
    let apart = Cache { is_joined: false, index_type: I64, ..cache(3, true) };
    let cases = [
        Case::latent(16, cache(64, false)).decoding(1, &[44, 0, 1]),
        Case::latent(64, cache(1, false)).decoding(1, &[200]),
        Case::latent(24, apart).decoding(1, &[170, 0, 32, 65]),
        Case::latent(128, cache(64, true)).decoding(1, &[63]),
        Case { sinks: Some(F32), ..Case::latent(8, cache(16, false)).decoding(1, &[0, 0]) },
        Case::latent(8, cache(16, true)).decoding(1, &Vec::from_iter(1..13)),
        Case::latent(8, cache(16, false)).decoding(1, &[]),
        Case::latent(64, scaled(cache(64, false))).decoding(1, &[190, 0, 9]),
        Case { sinks: Some(F32), ..Case::latent(8, scaled(cache(1, true))).decoding(1, &[70, 3]) },
    ];
    target.each(stretched(target, cases), check);
}
