//! Holds a case's results to float64.

use std::f64::consts::LN_2;

use ferrogemm::DType::F16;
use ferrogemm::Stream;
use ferrogemm_suite::Array;
use ferrogemm_suite::oracle::{Attended, dot};

use super::cache::Stored;
use super::call::Results;
use super::case::{Case, Sequence};

/// One query's results by float64, and by half-precision attention.
pub struct Expected {
    /// The sequence, token and head.
    place: [usize; 3],
    exact: Attended,
    /// Differs from `exact.rounded` where dequantizing to 16 bits rounds the keys.
    half: Option<Attended>,
}

impl Case {
    pub fn check(&self, streams: impl IntoIterator<Item = Stream>) {
        self.check_sequences(&self.generate(), streams);
    }

    pub fn check_sequences(
        &self,
        sequences: &[Sequence],
        streams: impl IntoIterator<Item = Stream>,
    ) {
        let expected = self.expected(sequences);
        for stream in streams {
            let settings = stream.settings();
            let (portable, sm_limit) = (settings.portable, settings.sm_limit);
            let context = format!("portable: {portable}, sm_limit: {sm_limit:?}");
            self.assert_close(&self.run(&stream, sequences), &expected, &context);
        }
    }

    pub fn expected(&self, sequences: &[Sequence]) -> Vec<Expected> {
        let mut expected = Vec::new();
        for (index, sequence) in sequences.iter().enumerate() {
            let exact = self.dequantize(sequence);
            let round = |x: &Array| Array::from_fn(self.dtype, &x.shape, |at| x.values[at]);
            let half = (self.stored() != Stored::Half).then(|| exact.each_ref().map(round));
            for row in 0..sequence.lengths()[0] * self.heads[0] {
                let [token, head] = [row / self.heads[0], row % self.heads[0]];
                let attend = |keys| self.attend(sequence, keys, [token, head]);
                let (exact, half) = (attend(&exact), half.as_ref().map(attend));
                expected.push(Expected { place: [index, token, head], exact, half });
            }
        }
        expected
    }

    fn attend(&self, sequence: &Sequence, [key, value]: &[Array; 2], at: [usize; 2]) -> Attended {
        let ([token, head], size) = (at, self.head_size);
        let (query, key_head) =
            (sequence.query.row(token, head), head * self.heads[1] / self.heads[0]);
        let scale = self.scale.map_or((size as f64).powf(-0.5), f64::from);
        let value = if self.is_latent() { key } else { value };
        let (mut scores, mut values) = (Vec::new(), Vec::new());
        for &pick in sequence.picks[self.visible(sequence.lengths(), token)].iter().flatten() {
            let score = scale * dot(query, key.row(pick, key_head));
            scores
                .push(self.soft_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()));
            values.push(value.row(pick, key_head));
        }
        Attended::new(&scores, self.sink(head), &values, self.value_size(), self.dtype)
    }

    /// The error may be twice that of half-precision attention.
    pub fn assert_close(&self, results: &[Results], expected: &[Expected], context: &str) {
        let (mut errors, mut half_errors) = (Vec::new(), Vec::new());
        let lse_errors = expected.iter().filter_map(|Expected { exact, half, .. }| {
            Some((half.as_ref()?.log_sum_exp - exact.log_sum_exp).abs())
        });
        let scale = f64::from(self.scale.unwrap_or(0.0));
        let lse_tolerance = 1e-4 * (1.0 + scale.abs()) + 2.0 * lse_errors.fold(0.0, f64::max);
        for Expected { place: [sequence, token, head], exact, half } in expected {
            let place = || format!("sequence {sequence}, token {token}, head {head} ({context})");
            let [out, lse] = results[*sequence].each_ref().map(|array| array.row(*token, *head));
            let (found, lse) =
                (lse[0] * if self.lse_base2 { LN_2 } else { 1.0 }, exact.log_sum_exp);
            assert!(
                found == lse || (found - lse).abs() <= lse_tolerance,
                "{} has a log-sum-exp of {found}, not {lse}",
                place()
            );
            let pairs = exact.exact.iter().zip(&half.as_ref().unwrap_or(exact).rounded);
            for (col, (found, (exact, half))) in out.iter().zip(pairs).enumerate() {
                let tolerance = if self.dtype == F16 { 1e-3 } else { 8e-3 } * (1.0 + exact.abs());
                assert!(
                    (found - exact).abs() <= tolerance + 2.0 * (half - exact).abs(),
                    "{} has {found} in column {col}, not {exact}",
                    place()
                );
                errors.push(found - exact);
                half_errors.push(half - exact);
            }
        }
        for power in [2, 16] {
            let norm = |errors: &[f64]| {
                errors
                    .iter()
                    .map(|error| error.powi(power))
                    .sum::<f64>()
                    .powf(1.0 / f64::from(power))
            };
            let (found, least) = (norm(&errors), norm(&half_errors));
            let worst = || {
                let sizes = errors.iter().map(|error| error.abs()).enumerate();
                let (at, _) = sizes.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
                expected[at / self.value_size()].place
            };
            assert!(
                found <= 2.0 * least,
                "the error's {power}-norm is {found}, and rounding gives {least}; \
                 the worst [sequence, token, head] is {:?} ({context})",
                worst()
            );
        }
    }
}

/// Demands equal bits.
#[track_caller]
pub fn assert_same(found: &[Results], expected: &[Results], context: &str) {
    assert_eq!(found.len(), expected.len());
    for (sequence, (found, expected)) in found.iter().zip(expected).enumerate() {
        for ((found, expected), name) in found.iter().zip(expected).zip(["out", "lse"]) {
            assert_eq!(found.shape, expected.shape);
            let mut pairs = found.values.iter().zip(&expected.values).enumerate();
            if let Some((at, (a, b))) = pairs.find(|(_, (a, b))| a.to_bits() != b.to_bits()) {
                let at = found.position(at);
                panic!("{context}: sequence {sequence} has {a} at {at:?} of {name}, not {b}");
            }
        }
    }
}
