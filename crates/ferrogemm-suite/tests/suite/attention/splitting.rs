//! Keys divided among blocks, and the bits that must not depend on how.

use ferrogemm::Causal::BottomRight;
use ferrogemm::DType::{F16, F32};
use ferrogemm_suite::{Array, Target};

use super::bound::assert_same;
use super::cache::{Cache, Table};
use super::case::{Case, Sequence};
use super::{batch_invariant, streams, stretched};

const SM_LIMITS: [Option<u32>; 3] = [None, Some(3), Some(1)];

fn gqa() -> Case {
    Case::paged(128, [4, 1], Cache::new(16, Table::Dense))
}

fn ragged() -> Case {
    Case { heads: [4, 2], causal: Some(BottomRight), ..Case::ragged(64, &[]) }
}

fn windowed() -> Case {
    Case { dtype: F16, head_size: 64, window: Some(300), sinks: Some(F32), ..gqa() }
}

fn latent(table: Table) -> Case {
    Case::latent(8, Cache::new(64, table))
}

fn check_at_every_limit(target: &Target, case: &Case) {
    case.check(SM_LIMITS.into_iter().flat_map(|limit| streams(target, limit)));
}

pub fn split_keys_are_merged(target: &Target) {
    let cases = [
        gqa().decoding(1, &[3, 1100, 0, 40]),
        Case { heads: [4, 2], sinks: Some(F32), ..gqa().decoding(2, &[257; 3]) },
        gqa().decoding(1, &[1; 19]),
        // Some parts hold no key that the first queries see.
        gqa().mixing(&[[1, 300], [40, 270], [0, 200], [1, 2]]),
        windowed().decoding(2, &[700, 20]),
        ragged().batch(1, [1, 1100]),
        ragged().mixing(&[[1, 600], [2, 0], [3, 129]]),
        latent(Table::Csr).decoding(1, &[2, 330, 0]),
        latent(Table::Indices { has_counts: true }).decoding(1, &[300, 0, 5]),
    ];
    target.each(stretched(target, cases), check_at_every_limit);
}

pub fn more_sequences_than_threads(target: &Target) {
    let keys = (0..420).map(|index| if index % 137 == 5 { 260 } else { index % 3 * (index % 2) });
    let case = Case { heads: [1, 1], ..windowed() }.decoding(1, &keys.collect::<Vec<_>>());
    // Or clusters would take it, which need no schedule.
    let case = Case { is_ragged: true, ..case };
    target.each(stretched(target, [case]), |target, case| case.check(streams(target, None)));
}

pub fn results_repeat(target: &Target) {
    let cases = [gqa().decoding(1, &[900, 7]), latent(Table::Dense).decoding(1, &[200])];
    target.each(stretched(target, cases), |target, case| {
        let sequences = case.generate();
        for stream in streams(target, None) {
            let [first, second] = [(); 2].map(|()| case.run(&stream, &sequences));
            assert_same(&second, &first, &format!("{:?}", stream.settings()));
        }
    });
}

fn last_token(array: &Array) -> Array {
    let shape = vec![1, array.shape[1], array.shape[2]];
    let values = array.values[array.values.len() - shape[1] * shape[2]..].to_vec();
    Array { dtype: array.dtype, shape, values }
}

/// The second sequence's bits, among the others, alone, and with its last token decoded alone.
pub fn batch_invariance(target: &Target) {
    let cases = [
        gqa().mixing(&[[1, 140], [20, 530], [2, 3]]),
        windowed().mixing(&[[1, 140], [9, 520]]),
        ragged().mixing(&[[1, 140], [40, 530]]),
        Case { heads: [1, 1], ..ragged() }.mixing(&[[2, 9], [70, 258]]),
        latent(Table::Csr).mixing(&[[1, 40], [3, 130]]),
        latent(Table::Indices { has_counts: false }).decoding(1, &[200, 100]),
    ];
    target.each(stretched(target, cases), |target, case| {
        let sequences = case.generate();
        let decoded = [Sequence { query: last_token(&sequences[1].query), ..sequences[1].clone() }];
        let [all, few, one] = SM_LIMITS.map(|limit| streams(target, limit).map(batch_invariant));
        for ((all, few), one) in all.zip(few).zip(one) {
            let context = |what| format!("{what}, portable: {}", all.settings().portable);
            let expected = case.run(&all, &sequences);
            case.assert_close(&expected, &case.expected(&sequences), &context("together"));
            assert_same(&case.run(&few, &sequences), &expected, &context("on three SMs"));
            assert_same(&case.run(&one, &sequences[1..2]), &expected[1..2], &context("alone"));
            let found = Case { is_ragged: false, ..case.clone() }.run(&all, &decoded);
            assert_same(&found, &[expected[1].each_ref().map(last_token)], &context("decoded"));
        }
    });
}
