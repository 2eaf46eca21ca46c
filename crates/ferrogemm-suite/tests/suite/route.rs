//! Routing: exact ids, and weights to FP32's precision.

use ferrogemm::DType::{self, BF16, F16, F32, I32, I64};
use ferrogemm::Route;
use ferrogemm_suite::{Array, Data, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::faults::assert_blames;

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => softmax, grouped_sigmoid, ties_go_to_the_lower_id, nan_counts_as_minus_infinity,
            bad_routes_are_refused;
    ]
}

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: usize,
    experts: usize,
    top_k: usize,
    /// For sigmoid scores: the groups, and how many are kept.
    groups: Option<[usize; 2]>,
    bias: Option<DType>,
    renormalizes: bool,
    /// Of the logits and of the ids.
    types: [DType; 2],
    layout: Layout,
}

const SCALE: f32 = 2.5;
const QWEN3: Case = Case {
    tokens: 37,
    experts: 128,
    top_k: 8,
    groups: None,
    bias: None,
    renormalizes: true,
    types: [BF16, I32],
    layout: Layout::ROWS,
};
const DEEPSEEK_V3: Case =
    Case { experts: 256, groups: Some([8, 4]), bias: Some(F32), types: [F32, I32], ..QWEN3 };

/// Indices from best to worst. The sort is stable, so the lower of two equals comes first.
fn ranking(scores: &[f64]) -> Vec<usize> {
    let mut order: Vec<_> = (0..scores.len()).collect();
    let score = |index: usize| scores[index].max(f64::NEG_INFINITY);
    order.sort_by(|&a, &b| score(b).partial_cmp(&score(a)).unwrap());
    order
}

impl Case {
    fn expected(&self, logits: &[f64], bias: &[f64]) -> Vec<(usize, f64)> {
        let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
        let score = |logit: f64| self.groups.map_or(logit.exp(), |_| 1.0 / (1.0 + (-logit).exp()));
        let biased =
            |(&logit, bias): (&f64, &f64)| self.groups.map_or(logit, |_| score(logit) + bias);
        let keys: Vec<_> = logits.iter().zip(bias).map(biased).collect();
        let [groups, kept] = self.groups.unwrap_or([1, 1]);
        let best_two = |keys: &[f64]| ranking(keys).iter().take(2).map(|&at| keys[at]).sum();
        let size = self.experts / groups;
        let kept = &ranking(&keys.chunks(size).map(best_two).collect::<Vec<_>>())[..kept];
        let ids: Vec<_> = ranking(&keys)
            .into_iter()
            .filter(|id| kept.contains(&(id / size)))
            .take(self.top_k)
            .collect();
        let total = match self.renormalizes {
            true => ids.iter().map(|&id| score(logits[id])).sum(),
            false => self.groups.map_or(total, |_| 1.0),
        };
        ids.into_iter().map(|id| (id, score(logits[id]) / total * f64::from(SCALE))).collect()
    }

    fn check(target: &Target, case: &Self) {
        let shape = [case.tokens, case.experts];
        case.check_on(
            target,
            &Array::random(case.types[0], &shape, Data::Gaussian, &mut Rng::with_seed(1)),
        );
    }

    fn check_on(&self, target: &Target, logits: &Array) {
        let (stream, rng) = (&target.stream, &mut Rng::with_seed(2));
        let spread = if self.bias.is_some() { 0.25 } else { 0.0 };
        let bias = Array::from_fn(self.bias.unwrap_or(F32), &[self.experts], |_| {
            spread * (rng.f64() - 0.5)
        });
        let [placed_logits, placed_bias] =
            [logits, &bias].map(|array| Placed::input(stream, array, self.layout));
        let mut route = match self.groups {
            None => Route::softmax(placed_logits.tensor()),
            Some([groups, kept]) => Route::sigmoid(placed_logits.tensor()).groups(groups, kept),
        };
        if self.bias.is_some() {
            route = route.bias(placed_bias.tensor());
        }
        let [mut ids, mut weights] = [self.types[1], F32]
            .map(|dtype| Placed::blank(stream, dtype, &[self.tokens, self.top_k], self.layout));
        let route = route.renormalize(self.renormalizes).scale(SCALE);
        route.run(stream, ids.tensor_mut(), weights.tensor_mut()).unwrap();

        let (ids, weights) = (ids.read(), weights.read());
        for token in 0..self.tokens {
            for (slot, (id, weight)) in
                self.expected(logits.row(0, token), &bias.values).into_iter().enumerate()
            {
                assert_eq!(ids.row(0, token)[slot], id as f64, "slot {slot} of token {token}");
                let found = weights.row(0, token)[slot];
                let is_close = (found - weight).abs() <= 4e-6 * weight;
                assert!(
                    is_close || (found.is_nan() && weight.is_nan()),
                    "{found} should be {weight}"
                );
            }
        }
    }
}

fn softmax(target: &Target) {
    let cases = [
        QWEN3,
        Case { tokens: 0, ..QWEN3 },
        Case { experts: 1, top_k: 1, ..QWEN3 },
        Case { experts: 60, top_k: 4, renormalizes: false, layout: Layout::COLUMNS, ..QWEN3 },
        Case { experts: 1024, top_k: 32, types: [F16, I64], layout: Layout::SPACED, ..QWEN3 },
    ];
    target.each(cases, Case::check);
}

fn grouped_sigmoid(target: &Target) {
    let cases = [
        DEEPSEEK_V3,
        Case { experts: 384, groups: Some([1, 1]), bias: Some(BF16), ..DEEPSEEK_V3 },
        Case { experts: 160, groups: Some([8, 3]), renormalizes: false, ..DEEPSEEK_V3 },
        Case { experts: 200, groups: Some([2, 1]), layout: Layout::SPACED, ..DEEPSEEK_V3 },
        Case { experts: 32, groups: Some([32, 8]), bias: None, ..DEEPSEEK_V3 },
    ];
    target.each(cases, Case::check);
}

fn ties_go_to_the_lower_id(target: &Target) {
    let unbiased = Case { bias: None, ..DEEPSEEK_V3 };
    target.each([QWEN3, unbiased, Case { groups: Some([32, 3]), ..unbiased }], |target, case| {
        let rng = &mut Rng::with_seed(3);
        let draw = |_| if rng.u8(..24) == 0 { 1.0 } else { [0.0, -0.0][rng.usize(..2)] };
        case.check_on(target, &Array::from_fn(case.types[0], &[case.tokens, case.experts], draw));
    });
}

fn nan_counts_as_minus_infinity(target: &Target) {
    target.each([QWEN3, DEEPSEEK_V3], |target, case| {
        let rng = &mut Rng::with_seed(4);
        // The first token has nothing but NaN.
        let draw = |at| if at < case.experts || rng.bool() { f64::NAN } else { rng.f64() };
        case.check_on(target, &Array::from_fn(case.types[0], &[case.tokens, case.experts], draw));
    });
}

fn bad_routes_are_refused(target: &Target) {
    let stream = &target.stream;
    let blank = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (logits, wide, bias) = (blank(F32, &[3, 16]), blank(F32, &[3, 1025]), blank(F32, &[16]));
    let (softmax, sigmoid) = (Route::softmax(logits.tensor()), Route::sigmoid(logits.tensor()));
    let (mut ids, mut weights) = (blank(I32, &[3, 4]), blank(F32, &[3, 4]));
    for (name, route) in [
        ("logits", Route::softmax(bias.tensor())),
        ("logits", Route::softmax(wide.tensor())),
        ("bias", softmax.bias(bias.tensor())),
        ("bias", sigmoid.bias(logits.tensor())),
        ("groups", softmax.groups(2, 1)),
        ("groups", sigmoid.groups(0, 0)),
        ("groups", sigmoid.groups(3, 1)),
        ("kept_groups", sigmoid.groups(4, 5)),
        ("top_k", sigmoid.groups(8, 1)),
    ] {
        assert_blames(route.run(stream, ids.tensor_mut(), weights.tensor_mut()), name);
    }
    assert_blames(softmax.run(stream, weights.tensor_mut(), ids.tensor_mut()), "ids");
    assert_blames(
        softmax.run(stream, ids.tensor_mut(), blank(F32, &[3, 5]).tensor_mut()),
        "weights",
    );
    weights.read().assert_equals(&weights.initial);
}
