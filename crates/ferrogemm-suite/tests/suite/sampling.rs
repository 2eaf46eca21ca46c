//! The sampler against float64: which tokens it may give, how often, and that devices agree.

use ferrogemm::DType::{self, BF16, F16, F32, I32, I64};
use ferrogemm::{DeviceSpec, Sampler, Stream, TensorMut};
use ferrogemm_sim::Simulator;
use ferrogemm_suite::{Array, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::faults::{assert_blames, assert_lacks_kernel};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => tokens_are_allowed_and_those_of_the_cpu, frequencies_pass_chi_square,
            greedy_takes_the_first_best, counters_advance_and_seeds_repeat;
        &[Kind::Sim] => teams_fit_the_partition;
        &[Kind::Gpu] => whole_vocabularies_agree_with_the_cpu;
        &[Kind::Cpu] => bad_samplers_are_refused;
    ]
}

#[derive(Clone, Copy, Debug)]
struct Options {
    temperature: f64,
    top_k: f64,
    top_p: f64,
    min_p: f64,
}

const PLAIN: Options = Options { temperature: 1.0, top_k: 0.0, top_p: 1.0, min_p: 0.0 };

#[derive(Clone, Copy, Debug)]
struct Input {
    dtype: DType,
    layout: Layout,
    are_logits: bool,
    is_joint: bool,
}

const LOGITS: Input =
    Input { dtype: BF16, layout: Layout::ROWS, are_logits: true, is_joint: false };
const PROBABILITIES: Input = Input { dtype: F32, are_logits: false, ..LOGITS };

impl Input {
    /// Each token's chance, with top-p and min-p loosened by `slack`.
    fn chances(self, scores: &[f64], options: Options, slack: f64) -> Vec<f64> {
        let Options { temperature, top_k, top_p, min_p } = options;
        let lowest = if self.are_logits { f64::NEG_INFINITY } else { 0.0 };
        let mut order = Vec::from_iter((0..scores.len()).filter(|&token| scores[token] > lowest));
        order.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
        let (mut chances, first) = (vec![0.0; scores.len()], order.first().copied().unwrap_or(0));
        let (best, is_warm) = (scores[first], !self.are_logits || temperature > 0.0);
        if order.is_empty() || best == f64::INFINITY || !is_warm || top_p <= 0.0 {
            chances[first] = 1.0;
            return chances;
        }
        let weight = |&token: &usize| match self.are_logits {
            true => ((scores[token] - best) / temperature).exp(),
            false => scores[token] / best,
        };
        let whole: f64 = order.iter().map(weight).sum();
        order.truncate(if top_k > 0.0 { top_k as usize } else { usize::MAX });
        let mass = if self.is_joint { whole } else { order.iter().map(weight).sum() };
        let mut before = 0.0;
        for token in &order {
            if before >= (top_p + slack) * mass || weight(token) < min_p.min(1.0) * (1.0 - slack) {
                break;
            }
            chances[*token] = weight(token);
            before += weight(token);
        }
        chances.iter().map(|chance| chance / before).collect()
    }

    /// One token for each of the `options`. A single row of scores serves them all.
    fn draw(self, stream: &Stream, scores: &Array, options: &[Options]) -> Vec<usize> {
        let (rows, vocabulary) = (options.len(), scores.shape[1]);
        let placed = Placed::input(stream, scores, self.layout);
        let view = match scores.shape[0] {
            1 => placed.tensor().as_strided(0, &[rows, vocabulary], &[0, 1]).unwrap(),
            _ => placed.tensor(),
        };
        let by_row = |dtype, field: fn(&Options) -> f64| {
            let values = Array::from_fn(dtype, &[rows], |row| field(&options[row]));
            Placed::input(stream, &values, self.layout)
        };
        let index = if self.are_logits { I32 } else { I64 };
        let (temperatures, ks) = (by_row(F32, |it| it.temperature), by_row(index, |it| it.top_k));
        let (top_ps, min_ps) = (by_row(F32, |it| it.top_p), by_row(F32, |it| it.min_p));
        let sampler = match self.are_logits {
            true => Sampler::logits(view).temperature_by_row(temperatures.tensor()),
            false => Sampler::probabilities(view),
        };
        // Some rows differ only in the seed, and others only in the counter.
        let state = Array::from_fn(I64, &[rows, 2], |at| [at / 16, at / 2 % 8][at % 2] as f64);
        let mut state = Placed::output(stream, &state, self.layout);
        let mut tokens = Placed::output(stream, &Array::filled(index, &[rows], -1.0), self.layout);
        sampler
            .top_k_by_row(ks.tensor())
            .top_p_by_row(top_ps.tensor())
            .min_p_by_row(min_ps.tensor())
            .joint(self.is_joint)
            .run(stream, state.tensor_mut(), tokens.tensor_mut())
            .unwrap();
        assert_eq!(state.read().values[1], 1.0);
        tokens.read().values.iter().map(|&token| token as i64 as usize).collect()
    }

    /// Peaked, flat, tied, masked, spoilt and empty rows, in turn.
    fn scores(self, [rows, vocabulary]: [usize; 2], rng: &mut Rng) -> Array {
        Array::from_fn(self.dtype, &[rows, vocabulary], |at| {
            let bell = rng.f64() + rng.f64() + rng.f64() + rng.f64() - 2.0;
            let masked = if rng.bool() { f64::NAN } else { f64::NEG_INFINITY };
            let logit = match at / vocabulary % 13 {
                0..=2 => 6.0 * bell,
                3 | 4 => bell,
                5 => (3.0 * bell).round(),
                6 => [0.0, -0.0][at % 2],
                7 => -((at % vocabulary) as f64) / 300.0,
                8 if rng.bool() => bell - 9.0,
                9 if rng.usize(..vocabulary) < 20 => bell,
                10 if rng.usize(..vocabulary) < 3 => f64::INFINITY,
                10 | 11 => 40.0 * bell - 70.0,
                _ => masked,
            };
            match self.are_logits {
                true => logit,
                false if logit == f64::NEG_INFINITY => [0.0, -1.0][at % 2],
                false => logit.exp(),
            }
        })
    }

    fn check_random_rows(self, stream: &Stream, shape: [usize; 2], seed: u64) {
        let mut rng = Rng::with_seed(seed);
        let scores = self.scores(shape, &mut rng);
        let mut one_of = |choices: &[f64]| f64::from(choices[rng.usize(..choices.len())] as f32);
        let options = Vec::from_iter((0..shape[0]).map(|_| Options {
            temperature: one_of(&[1.0, 1.0, 0.7, 0.7, 1.5, 1.5, 1e-3, 1e-42, 1e9, 0.0, f64::NAN]),
            top_k: one_of(&[0.0, 0.0, 0.0, -1.0, 1.0, 2.0, 50.0, 50.0, 256.0, 257.0, 3e3, 1e9]),
            top_p: one_of(&[1.0, 2.0, f64::NAN, 0.95, 0.9, 0.9, 0.5, 0.5, 0.1, 1e-3, 1e-30, 0.0]),
            min_p: one_of(&[0.0, 0.0, 0.0, 0.0, -1.0, 0.05, 0.5, 2.0]),
        }));
        let tokens = self.draw(stream, &scores, &options);
        for (row, (&token, &options)) in tokens.iter().zip(&options).enumerate() {
            let chance = self.chances(scores.row(0, row), options, 1e-5)[token];
            assert!(chance > 0.0, "row {row} gave {token} under {options:?}");
        }
        assert_eq!(tokens, self.draw(&Stream::cpu(), &scores, &options));
    }
}

fn tokens_are_allowed_and_those_of_the_cpu(target: &Target) {
    let cases = [
        (LOGITS, [39, 4104]),
        (LOGITS, [13, 8]),
        (Input { is_joint: true, ..LOGITS }, [2, 40_000]),
        (PROBABILITIES, [26, 4100]),
        (Input { is_joint: true, ..PROBABILITIES }, [26, 700]),
        (Input { layout: Layout::COLUMNS, ..LOGITS }, [13, 1001]),
        (Input { layout: Layout::ODD_OFFSET, ..LOGITS }, [3, 1]),
    ];
    target.each(cases, |target, &(input, shape)| {
        input.check_random_rows(&target.stream, shape, shape[1] as u64);
    });
}

fn whole_vocabularies_agree_with_the_cpu(target: &Target) {
    let cases = [
        (LOGITS, [26, 128_256]),
        (LOGITS, [13, 524_288]),
        (Input { dtype: F32, is_joint: true, ..LOGITS }, [13, 262_208]),
        (Input { dtype: F16, ..LOGITS }, [39, 50_257]),
        (Input { dtype: BF16, ..PROBABILITIES }, [130, 32_000]),
        (PROBABILITIES, [39, 151_936]),
        (PROBABILITIES, [600, 9000]),
    ];
    target.each(cases, |target, &(input, shape)| input.check_random_rows(&target.stream, shape, 1));
}

/// Teams of eight, and of three in a share of a card.
fn teams_fit_the_partition(target: &Target) {
    target.each([(8, [5, 17_000]), (3, [26, 8200])], |_, &(largest_cluster, shape)| {
        let spec = DeviceSpec::named("h100").unwrap();
        let simulator = Simulator::new(spec.clone(), 0);
        simulator.partition(spec.sm_count, largest_cluster);
        LOGITS.check_random_rows(&simulator.gpu().default_stream(), shape, 3);
    });
}

/// Pearson's statistic, in standard deviations above its mean (Wilson and Hilferty). Tokens are
/// pooled by rank until ten draws are expected.
fn chi_square(tokens: &[usize], chances: &[f64]) -> f64 {
    let mut counts = vec![0.0; chances.len()];
    tokens.iter().for_each(|&token| counts[token] += 1.0);
    let mut order = Vec::from_iter(0..chances.len());
    order.sort_by(|&a, &b| chances[a].total_cmp(&chances[b]));
    let mut pools = vec![[0.0; 2]];
    for token in order {
        assert!(chances[token] > 0.0 || counts[token] == 0.0, "token {token} is not allowed");
        if pools.last().is_some_and(|&[_, expected]| expected >= 10.0) {
            pools.push([0.0; 2]);
        }
        let [found, expected] = pools.last_mut().unwrap();
        *found += counts[token];
        *expected += chances[token] * tokens.len() as f64;
    }
    let sum: f64 =
        pools.iter().map(|[found, expected]| (found - expected).powi(2) / expected).sum();
    let freedom = (pools.len() - 1) as f64;
    let variance = 2.0 / (9.0 * freedom);
    ((sum / freedom).cbrt() - 1.0 + variance) / variance.sqrt()
}

fn frequencies_pass_chi_square(target: &Target) {
    let (draws, vocabulary, step) = match target.kind {
        Kind::Cpu => (1000, 304, 1),
        Kind::Sim => (48, 304, 3),
        Kind::Gpu => (100_000, 32_000, 1),
    };
    let cases = [
        (LOGITS, Options { temperature: 0.7, ..PLAIN }),
        (LOGITS, Options { top_k: 20.0, top_p: 0.8, ..PLAIN }),
        (LOGITS, Options { temperature: 4.0, top_k: 270.0, top_p: 0.25, ..PLAIN }),
        (PROBABILITIES, Options { top_p: 0.7, ..PLAIN }),
        (PROBABILITIES, Options { min_p: 0.2, ..PLAIN }),
        (Input { is_joint: true, ..PROBABILITIES }, Options { top_k: 99.0, top_p: 0.6, ..PLAIN }),
    ];
    target.each(cases.into_iter().step_by(step), |target, &(input, options)| {
        let mut rng = Rng::with_seed(5);
        let scores = Array::from_fn(input.dtype, &[1, vocabulary], |_| {
            let logit = 3.0 * (rng.f64() + rng.f64() + rng.f64());
            if input.are_logits { logit } else { logit.exp() }
        });
        let tokens = input.draw(&target.stream, &scores, &vec![options; draws]);
        let deviations = chi_square(&tokens, &input.chances(&scores.values, options, 0.0));
        assert!(deviations.abs() < 3.5, "{deviations}");
    });
}

fn greedy_takes_the_first_best(target: &Target) {
    let cases = [
        (LOGITS, [13, 4104]),
        (LOGITS, [1, 70_000]),
        (LOGITS, [0, 8]),
        (PROBABILITIES, [13, 700]),
        (Input { dtype: F16, layout: Layout::SPACED, ..LOGITS }, [13, 131]),
    ];
    target.each(cases, |target, &(input, shape)| {
        let (stream, scores) = (&target.stream, input.scores(shape, &mut Rng::with_seed(2)));
        let placed = Placed::input(stream, &scores, input.layout);
        let mut tokens =
            Placed::output(stream, &Array::filled(I32, &shape[..1], -1.0), input.layout);
        let new = if input.are_logits { Sampler::logits } else { Sampler::probabilities };
        new(placed.tensor()).run_greedy(stream, tokens.tensor_mut()).unwrap();
        for (row, &token) in tokens.read().values.iter().enumerate() {
            let chances = input.chances(scores.row(0, row), Options { top_k: 1.0, ..PLAIN }, 0.0);
            assert_eq!(
                chances.iter().position(|&it| it == 1.0).unwrap() as f64,
                token,
                "row {row}"
            );
        }
    });
}

fn counters_advance_and_seeds_repeat(target: &Target) {
    let stream = &target.stream;
    let logits = Placed::input(stream, &Array::filled(BF16, &[3, 512], 0.0), Layout::ROWS);
    let sampler =
        Sampler::logits(logits.tensor()).temperature(0.5).top_k(400).top_p(0.5).min_p(0.1);
    // The second row is a step behind the first, and the third has another seed.
    let mut state = stream.upload(&[i64::MIN, 0, i64::MIN, -1, 0, 0]).unwrap();
    let mut tokens = stream.zeros::<i64>(3).unwrap();
    let [first, second] = [(); 2].map(|()| {
        let outputs = (state.tensor_mut(&[3, 2]).unwrap(), tokens.tensor_mut(&[3]).unwrap());
        sampler.run(stream, outputs.0, outputs.1).unwrap();
        stream.download(&tokens).unwrap()
    });
    assert_eq!(stream.download(&state).unwrap(), [i64::MIN, 2, i64::MIN, 1, 0, 2]);
    assert_eq!(first[0], second[1]);
    assert!(first[0] != second[0] && first[0] != first[2]);
    assert!(first.iter().chain(&second).all(|&token| token < 200));
}

fn bad_samplers_are_refused(target: &Target) {
    let stream = &target.stream;
    let blank = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (scores, reals, halves) = (blank(F32, &[2, 8]), blank(F32, &[2]), blank(F16, &[2]));
    let (mut state, mut tokens, ks) = (blank(I64, &[2, 2]), blank(I64, &[2]), blank(I64, &[2]));
    let (scores, reals) = (scores.tensor(), reals.tensor());
    let (sampler, with_width) =
        (Sampler::logits(scores), |width| scores.as_strided(0, &[2, width], &[0, 0]).unwrap());
    for (name, sampler) in [
        ("logits", Sampler::logits(reals)),
        ("logits", Sampler::logits(with_width(0))),
        ("probabilities", Sampler::probabilities(ks.tensor())),
        ("temperature", Sampler::probabilities(scores).temperature(0.5)),
        ("temperature", Sampler::probabilities(scores).temperature_by_row(reals)),
        ("temperature", sampler.temperature(-1.0)),
        ("temperature", sampler.temperature(f32::INFINITY)),
        ("temperature", sampler.temperature_by_row(halves.tensor())),
        ("top_k", sampler.top_k_by_row(reals)),
        ("top_p", sampler.top_p(1.5)),
        ("top_p", sampler.top_p_by_row(scores)),
        ("min_p", sampler.min_p(f32::NAN)),
    ] {
        assert_blames(sampler.run(stream, state.tensor_mut(), tokens.tensor_mut()), name);
    }
    let vast = Sampler::logits(with_width((1 << 19) + 1));
    assert_lacks_kernel(vast.run(stream, state.tensor_mut(), tokens.tensor_mut()), "logits");
    for mut wrong in [blank(I32, &[2, 2]), blank(I64, &[2]), blank(I64, &[1, 2])] {
        assert_blames(sampler.run(stream, wrong.tensor_mut(), tokens.tensor_mut()), "state");
    }
    assert_blames(sampler.run_greedy(stream, state.tensor_mut()), "tokens");
    // SAFETY: the memory is writable, and the calls are refused before it is touched.
    let alias = |view| unsafe { TensorMut::assume_writable(view) };
    let with_ks = sampler.top_k_by_row(ks.tensor());
    assert_blames(with_ks.run_greedy(stream, alias(ks.tensor())), "tokens");
    let seeds = state.tensor().as_strided(0, &[2], &[2]).unwrap();
    assert_blames(sampler.run(stream, alias(state.tensor()), alias(seeds)), "state");
}
