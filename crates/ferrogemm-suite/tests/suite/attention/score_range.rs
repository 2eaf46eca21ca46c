//! Scores that strain a lazily raised maximum, and weights that are kept in FP16.

use ferrogemm_suite::Target;

use super::cache::{Cache, Stored, Table};
use super::case::{Case, Sequence};
use super::{check, streams};

/// E4M3 holds each digit to this base exactly.
const BASE: usize = 16;

/// MLA in 16 bits and over E4M3, sparse attention, and GQA over E4M3. Each decodes one sequence.
fn forms(keys: usize) -> [Case; 5] {
    let cache = |stored, table| Cache { stored, ..Cache::new(64, table) };
    let forms = [
        Case::latent(8, cache(Stored::Half, Table::Dense)),
        Case::latent(8, cache(Stored::Fp8, Table::Dense)),
        Case::latent(17, cache(Stored::Fp8, Table::Dense)),
        Case::latent(8, cache(Stored::ScaledFp8, Table::Indices { has_counts: false })),
        Case::paged(128, [8, 1], cache(Stored::Fp8, Table::Dense)),
    ];
    forms.map(|case| Case { scale: Some(0.05), ..case.decoding(1, &[keys]) })
}

/// A sequence whose scores are `unit(head) * level(key)` and a little noise. The last three columns
/// of a key hold its level's digits.
fn shaped(case: &Case, unit: impl Fn(usize) -> f64, level: impl Fn(usize) -> usize) -> Sequence {
    let (mut sequence, size) = (case.generate().remove(0), case.head_size);
    let scale = f64::from(case.scale.unwrap() * case.cache_scales()[0]);
    let places = [1, BASE, BASE * BASE];
    for (head, query) in sequence.query.values.chunks_mut(size).enumerate() {
        query.iter_mut().for_each(|value| *value /= 4.0);
        let unit = ferrogemm::bf16::from_f64(unit(head) / scale).to_f64();
        query[size - 3..].copy_from_slice(&places.map(|place| unit * place as f64));
    }
    for (index, key) in sequence.key.values.chunks_mut(size).enumerate() {
        key[size - 3..].copy_from_slice(&places.map(|place| (level(index) / place % BASE) as f64));
    }
    sequence
}

/// On one multiprocessor, a block carries its maximum through the whole sequence.
fn check_unsplit(target: &Target, case: &Case, sequence: Sequence) {
    case.check_sequences(&[sequence], streams(target, Some(1)));
}

/// From a head whose scores never pass the first by much, to one where those of each step do.
pub fn steadily_rising_scores(target: &Target) {
    target.each(forms(400), |target, case| {
        check_unsplit(target, case, shaped(case, |head| 0.002 * 2f64.powi(head as i32), |key| key));
    });
}

/// Its value is zero, as that of an attention sink nearly is, so the result is the weak keys' alone.
pub fn one_key_dominates(target: &Target) {
    const KEYS: usize = 2100;
    let cases = forms(KEYS).into_iter().flat_map(|case| [(case.clone(), 1), (case, KEYS - 2)]);
    target.each_or_half(cases, |target, (case, dominant)| {
        // Beyond these, weights in FP16 are subnormal.
        let lead = |head| 4.0 + 2.0 * (head % 8) as f64;
        let mut sequence = shaped(case, lead, |key| usize::from(key == *dominant));
        sequence.picks[*dominant] = Some(*dominant);
        let values = if case.is_latent() { &mut sequence.key } else { &mut sequence.value };
        values.values[dominant * case.head_size..][..case.value_size()].fill(0.0);
        let sequences = [sequence];
        let expected = case.expected(&sequences);
        for stream in streams(target, Some(1)) {
            let results = case.run(&stream, &sequences);
            // The heads' results differ by orders of magnitude.
            for head in expected.chunks(1) {
                case.assert_close(&results, head, &format!("{:?}", stream.settings()));
            }
        }
    });
}

/// The larger leaves each query one key.
pub fn large_scales_over_caches(target: &Target) {
    let scaled = |case: Case| [3.0, 1e12].map(|scale| Case { scale: Some(scale), ..case.clone() });
    target.each_or_half(forms(170).into_iter().flat_map(scaled), check);
}
