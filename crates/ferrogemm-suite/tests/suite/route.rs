//! Routing: exact ids, and weights to FP32's precision.

use ferrogemm::DType::{self, BF16, F16, F32, I32, I64};
use ferrogemm::{Route, TensorMut};
use ferrogemm_suite::{Array, Data, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::faults::{assert_blames, assert_lacks_kernel};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => softmax, grouped_softmax, biased_softmax, grouped_sigmoid, sqrt_softplus,
            large_logits_keep_their_order, chosen_experts_are_weighed, ties_go_to_the_lower_id,
            nan_counts_as_minus_infinity, bad_routes_are_refused, missing_rules_are_unsupported;
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scores {
    Softmax,
    Sigmoid,
    SigmoidAfterTopK,
    SqrtSoftplus,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: usize,
    experts: usize,
    top_k: usize,
    scores: Scores,
    /// The groups, and how many are kept.
    groups: [usize; 2],
    group_top_k: Option<usize>,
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
    scores: Scores::Softmax,
    groups: [1, 1],
    group_top_k: None,
    bias: None,
    renormalizes: true,
    types: [BF16, I32],
    layout: Layout::ROWS,
};
const DEEPSEEK_V2: Case =
    Case { experts: 160, top_k: 6, groups: [8, 3], renormalizes: false, ..QWEN3 };
const DEEPSEEK_V3: Case = Case {
    experts: 256,
    scores: Scores::Sigmoid,
    groups: [8, 4],
    bias: Some(F32),
    types: [F32, I32],
    ..QWEN3
};
const DEEPSEEK_V4: Case =
    Case { top_k: 6, scores: Scores::SqrtSoftplus, groups: [1, 1], ..DEEPSEEK_V3 };
const LLAMA_4: Case =
    Case { top_k: 1, scores: Scores::SigmoidAfterTopK, renormalizes: false, ..QWEN3 };

/// Indices from best to worst. The sort is stable, so the lower of two equals comes first.
fn ranking(scores: &[f64]) -> Vec<usize> {
    let mut order: Vec<_> = (0..scores.len()).collect();
    let score = |index: usize| scores[index].max(f64::NEG_INFINITY);
    order.sort_by(|&a, &b| score(b).partial_cmp(&score(a)).unwrap());
    order
}

impl Case {
    /// A softmax leaves NaN out of its sum where renormalizing cancels that sum.
    fn scores(&self, logits: &[f64]) -> Vec<f64> {
        let terms = logits.iter().map(|logit| logit.exp());
        let total: f64 = terms.filter(|term| !(self.renormalizes && term.is_nan())).sum();
        let score = |logit: &f64| match self.scores {
            Scores::Softmax => logit.exp() / total,
            Scores::Sigmoid | Scores::SigmoidAfterTopK => 1.0 / (1.0 + (-logit).exp()),
            Scores::SqrtSoftplus => logit.exp().ln_1p().sqrt(),
        };
        logits.iter().map(score).collect()
    }

    fn choose(&self, logits: &[f64], bias: &[f64]) -> Vec<f64> {
        let keys = match self.scores {
            Scores::SigmoidAfterTopK => logits.to_vec(),
            _ => self.scores(logits).iter().zip(bias).map(|(score, bias)| score + bias).collect(),
        };
        let is_like_v2 = self.scores == Scores::Softmax && self.bias.is_none();
        let summed = self.group_top_k.unwrap_or(if is_like_v2 { 1 } else { 2 });
        let of_group = |keys: &[f64]| ranking(keys).iter().take(summed).map(|&at| keys[at]).sum();
        let [groups, kept] = self.groups;
        let size = self.experts / groups;
        let kept = &ranking(&keys.chunks(size).map(of_group).collect::<Vec<_>>())[..kept];
        let ids = ranking(&keys).into_iter().filter(|id| kept.contains(&(id / size)));
        ids.take(self.top_k).map(|id| id as f64).collect()
    }

    fn weigh(&self, logits: &[f64], ids: &[f64]) -> Vec<f64> {
        let scores = self.scores(logits);
        let chosen = || ids.iter().map(|&id| if id < 0.0 { 0.0 } else { scores[id as usize] });
        let total = if self.renormalizes { chosen().sum::<f64>() + 1e-20 } else { 1.0 };
        chosen().map(|score| score / total * f64::from(SCALE)).collect()
    }

    fn gaussian_logits(&self) -> Array {
        let shape = [self.tokens, self.experts];
        Array::random(self.types[0], &shape, Data::Gaussian, &mut Rng::with_seed(1))
    }

    fn check(target: &Target, case: &Self) {
        case.check_on(target, &case.gaussian_logits());
    }

    fn route<'a>(&self, logits: &'a Placed) -> Route<'a> {
        let new = match self.scores {
            Scores::Softmax => Route::softmax,
            Scores::Sigmoid => Route::sigmoid,
            Scores::SigmoidAfterTopK => Route::sigmoid_after_top_k,
            Scores::SqrtSoftplus => Route::sqrt_softplus,
        };
        let route = new(logits.tensor()).groups(self.groups[0], self.groups[1]);
        let route = self.group_top_k.map_or(route, |count| route.group_top_k(count));
        route.renormalize(self.renormalizes).scale(SCALE)
    }

    fn check_on(&self, target: &Target, logits: &Array) {
        let rng = &mut Rng::with_seed(2);
        let spread = match (self.bias, self.scores) {
            (None, _) => 0.0,
            (_, Scores::Softmax) => 8.0 / self.experts as f64,
            _ => 0.25,
        };
        let bias = Array::from_fn(self.bias.unwrap_or(F32), &[self.experts], |_| {
            spread * (rng.f64() - 0.5)
        });
        let [placed_logits, placed_bias] =
            [logits, &bias].map(|array| Placed::input(&target.stream, array, self.layout));
        let mut route = self.route(&placed_logits);
        if self.bias.is_some() {
            route = route.bias(placed_bias.tensor());
        }
        self.compare(target, route, logits, |token| {
            self.choose(logits.row(0, token), &bias.values)
        });
    }

    fn compare(
        &self,
        target: &Target,
        route: Route<'_>,
        logits: &Array,
        ids_of: impl Fn(usize) -> Vec<f64>,
    ) {
        let stream = &target.stream;
        let [mut ids, mut weights] = [self.types[1], F32]
            .map(|dtype| Placed::blank(stream, dtype, &[self.tokens, self.top_k], self.layout));
        route.run(stream, ids.tensor_mut(), weights.tensor_mut()).unwrap();

        let (ids, weights) = (ids.read(), weights.read());
        for token in 0..self.tokens {
            assert_eq!(ids.row(0, token), ids_of(token), "token {token}");
            let expected = self.weigh(logits.row(0, token), ids.row(0, token));
            for (found, weight) in weights.row(0, token).iter().zip(expected) {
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

fn grouped_softmax(target: &Target) {
    let cases = [
        DEEPSEEK_V2,
        Case { groups: [2, 1], renormalizes: true, layout: Layout::SPACED, ..DEEPSEEK_V2 },
        Case { experts: 150, groups: [6, 2], group_top_k: Some(2), ..DEEPSEEK_V2 },
    ];
    target.each(cases, Case::check);
}

fn biased_softmax(target: &Target) {
    let ernie = Case { experts: 60, bias: Some(F32), ..QWEN3 };
    let cases = [ernie, Case { renormalizes: false, ..ernie }, Case { groups: [4, 2], ..ernie }];
    target.each(cases, Case::check);
}

fn grouped_sigmoid(target: &Target) {
    let cases = [
        DEEPSEEK_V3,
        Case { experts: 896, top_k: 16, groups: [1, 1], bias: Some(BF16), ..DEEPSEEK_V3 },
        Case { experts: 160, groups: [8, 3], renormalizes: false, ..DEEPSEEK_V3 },
        Case { experts: 200, groups: [2, 1], layout: Layout::SPACED, ..DEEPSEEK_V3 },
        Case { experts: 32, groups: [32, 8], bias: None, ..DEEPSEEK_V3 },
        Case { experts: 64, group_top_k: Some(1), ..DEEPSEEK_V3 },
    ];
    target.each(cases, Case::check);
}

fn sqrt_softplus(target: &Target) {
    let grouped = Case { experts: 60, groups: [4, 2], layout: Layout::COLUMNS, ..DEEPSEEK_V4 };
    target.each([DEEPSEEK_V4, grouped], Case::check);

    // In FP32, 1 + exp(x) is 1 at one end and infinite at the other.
    let every =
        Case { tokens: 8, experts: 32, top_k: 32, bias: None, renormalizes: false, ..DEEPSEEK_V4 };
    every.check_on(target, &Array::from_fn(F32, &[8, 32], |at| at as f64 - 80.0));
}

/// In FP32 every sigmoid above 17 is 1, and a softmax is 0 far below its largest logit.
fn large_logits_keep_their_order(target: &Target) {
    target.each([LLAMA_4, Case { top_k: 8, renormalizes: true, ..LLAMA_4 }], |target, case| {
        let gaussian = case.gaussian_logits();
        case.check_on(target, &gaussian);
        case.check_on(
            target,
            &Array::from_fn(BF16, &gaussian.shape, |at| 16.0 * gaussian.values[at]),
        );
    });

    let stream = &target.stream;
    let logits = Array::from_fn(F32, &[1, 6], |at| [-9.0, -8.0, -7.0, -9.0, 0.0, 500.0][at]);
    let logits = Placed::input(stream, &logits, Layout::ROWS);
    let [mut ids, mut weights] =
        [I32, F32].map(|dtype| Placed::blank(stream, dtype, &[1, 3], Layout::ROWS));
    let route = Route::softmax(logits.tensor()).groups(3, 2);
    route.run(stream, ids.tensor_mut(), weights.tensor_mut()).unwrap();
    assert_eq!(ids.read().values, [5.0, 4.0, 2.0]);
    assert_eq!(weights.read().values, [1.0, 0.0, 0.0]);
}

fn chosen_experts_are_weighed(target: &Target) {
    let hashed = Case { bias: None, ..DEEPSEEK_V4 };
    let cases = [
        (hashed, I64),
        (Case { top_k: 1, layout: Layout::SPACED, ..hashed }, I64),
        (
            Case {
                experts: 60,
                renormalizes: false,
                types: [F16, I64],
                layout: Layout::COLUMNS,
                ..QWEN3
            },
            I32,
        ),
    ];
    target.each(cases, |target, &(case, dtype)| {
        let (rng, experts) = (&mut Rng::with_seed(5), case.experts as f64);
        // The last would name an expert if it were cut to 32 bits.
        let strays = [-1.0, experts, if dtype == I64 { 2_f64.powi(32) } else { -7.0 }];
        let chosen = Array::from_fn(dtype, &[case.tokens, case.top_k], |at| {
            strays.get(at % 11).copied().unwrap_or(rng.usize(..case.experts) as f64)
        });
        let logits = case.gaussian_logits();
        let [placed_logits, placed_chosen] =
            [&logits, &chosen].map(|array| Placed::input(&target.stream, array, case.layout));
        let route = case.route(&placed_logits).chosen(placed_chosen.tensor());
        let id = |&id: &f64| if strays.contains(&id) { -1.0 } else { id };
        case.compare(target, route, &logits, |token| chosen.row(0, token).iter().map(id).collect());
    });
}

fn ties_go_to_the_lower_id(target: &Target) {
    let unbiased = Case { bias: None, ..DEEPSEEK_V3 };
    let cases = [QWEN3, DEEPSEEK_V2, LLAMA_4, unbiased, Case { groups: [32, 3], ..unbiased }];
    target.each(cases, |target, case| {
        let rng = &mut Rng::with_seed(3);
        let draw = |_| if rng.u8(..24) == 0 { 1.0 } else { [0.0, -0.0][rng.usize(..2)] };
        case.check_on(target, &Array::from_fn(case.types[0], &[case.tokens, case.experts], draw));
    });
}

fn nan_counts_as_minus_infinity(target: &Target) {
    let cases =
        [QWEN3, Case { renormalizes: true, ..DEEPSEEK_V2 }, DEEPSEEK_V3, DEEPSEEK_V4, LLAMA_4];
    target.each(cases, |target, case| {
        let rng = &mut Rng::with_seed(4);
        // The first token has nothing but NaN.
        let draw = |at| if at < case.experts || rng.bool() { f64::NAN } else { rng.f64() };
        case.check_on(target, &Array::from_fn(case.types[0], &[case.tokens, case.experts], draw));
    });
}

fn bad_routes_are_refused(target: &Target) {
    let stream = &target.stream;
    let blank = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (logits, chosen, bias) = (blank(F32, &[3, 16]), blank(I32, &[3, 4]), blank(F32, &[16]));
    let (softmax, sigmoid) = (Route::softmax(logits.tensor()), Route::sigmoid(logits.tensor()));
    let (mut ids, mut weights) = (blank(I32, &[3, 4]), blank(F32, &[3, 4]));
    let wide = blank(F32, &[3, 1025]);
    for (name, route) in [
        ("logits", Route::softmax(wide.tensor())),
        ("logits", Route::softmax(bias.tensor())),
        ("bias", sigmoid.bias(bias.tensor()).chosen(chosen.tensor())),
        ("bias", sigmoid.bias(logits.tensor())),
        ("groups", softmax.groups(2, 1).chosen(chosen.tensor())),
        ("groups", sigmoid.groups(0, 0)),
        ("groups", sigmoid.groups(3, 1)),
        ("kept_groups", sigmoid.groups(4, 5)),
        ("group_top_k", sigmoid.groups(4, 2).group_top_k(0)),
        ("chosen", sigmoid.chosen(chosen.tensor().t())),
        ("chosen", sigmoid.chosen(logits.tensor())),
        ("top_k", sigmoid.groups(8, 1)),
    ] {
        assert_blames(route.run(stream, ids.tensor_mut(), weights.tensor_mut()), name);
    }
    assert_blames(softmax.run(stream, weights.tensor_mut(), ids.tensor_mut()), "ids");
    assert_blames(
        softmax.run(stream, ids.tensor_mut(), blank(F32, &[3, 5]).tensor_mut()),
        "weights",
    );
    // SAFETY: the memory is writable, and the call is refused before it is touched.
    let shared = unsafe { TensorMut::assume_writable(ids.tensor()) };
    assert_blames(softmax.chosen(ids.tensor()).run(stream, shared, weights.tensor_mut()), "ids");
    weights.read().assert_equals(&weights.initial);
}

fn missing_rules_are_unsupported(target: &Target) {
    let stream = &target.stream;
    let blank = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (logits, bias) = (blank(F32, &[3, 64]), blank(F32, &[64]));
    let sigmoid = Route::sigmoid(logits.tensor());
    let after_top_k = Route::sigmoid_after_top_k(logits.tensor());
    for (name, route) in [
        ("group_top_k", sigmoid.groups(4, 2).group_top_k(3)),
        ("bias", after_top_k.bias(bias.tensor())),
        ("groups", after_top_k.groups(4, 2)),
    ] {
        let [mut ids, mut weights] = [I32, F32].map(|dtype| blank(dtype, &[3, 4]));
        assert_lacks_kernel(route.run(stream, ids.tensor_mut(), weights.tensor_mut()), name);
        weights.read().assert_equals(&weights.initial);
    }
}
