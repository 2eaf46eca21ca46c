//! A mixture-of-experts layer in any format and variant, and its result in float64.

use std::f64::consts::PI;

use ferrogemm::DType::{self, BF16, E4M3, E5M2, F16, F32, I32};
use ferrogemm::{Activation, Block, Moe, Stream};
use ferrogemm_suite::oracle::{dot, quantize, round};
use ferrogemm_suite::{
    Array, Coded, Data, Factor, Format, Layout, Placed, PlacedCoded, PlacedFactor, Rng, Target,
};

pub const BLOCK_FP8: Format = Format::new(E4M3, F32, [128, 128]);

/// A shared expert's intermediate size and format, and the type of its weights for the tokens.
pub type Shared = (usize, Format, Option<DType>);

#[derive(Clone, Copy, Debug)]
pub struct Model {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    pub hidden: usize,
    pub intermediate: usize,
    /// Of `gate_up` and `down`.
    pub formats: [Format; 2],
    /// Of the tokens, the ids and the routing weights.
    pub types: [DType; 3],
    pub activation: Activation,
    pub activation_format: Option<ferrogemm::Format>,
    pub limit: Option<f32>,
    pub up_first: bool,
    pub interleaved: bool,
    pub weights_on_input: bool,
    pub biases: [Option<DType>; 2],
    pub shared: Option<Shared>,
    /// Of all but the weights.
    pub layout: Layout,
}

/// The local experts' ids start here, and one id on either side of them is foreign.
const FIRST_EXPERT: usize = 1;

impl Model {
    pub fn new(format: Format, [hidden, intermediate]: [usize; 2]) -> Self {
        Self {
            tokens: 7,
            top_k: 3,
            experts: 3,
            hidden,
            intermediate,
            formats: [format; 2],
            types: [if format == Format::F16 { F16 } else { BF16 }, I32, F32],
            activation: Activation::SwiGlu,
            activation_format: None,
            limit: None,
            up_first: false,
            interleaved: false,
            weights_on_input: false,
            biases: [None; 2],
            shared: None,
            layout: Layout::ROWS,
        }
    }

    pub fn check(target: &Target, model: &Self) {
        let layer = model.generate();
        layer.check(&layer.place(&target.stream).run());
    }

    pub fn generate(&self) -> Layer {
        let &Self { tokens, top_k, experts, hidden, intermediate, types, .. } = self;
        let rng = &mut Rng::with_seed(0);
        let projections = if self.activation == Activation::Relu2 { 1 } else { 2 };
        let mut pair = |formats: [Format; 2], stack: &[usize], size: usize| {
            let shapes = [[projections * size, hidden], [hidden, size]];
            [0, 1].map(|at| Coded::random(formats[at], &[stack, &shapes[at]].concat(), rng))
        };
        let routed = pair(self.formats, &[experts], intermediate);
        let shared = self.shared.map(|(size, format, _)| pair([format; 2], &[], size));

        let mut gaussian = |dtype, shape: &[usize], size: f64| {
            let unit = Array::random(F32, shape, Data::Gaussian, rng);
            Array::from_fn(dtype, shape, |index| size * unit.values[index])
        };
        // Gates then have a spread of about two, where the activations differ most.
        let weights = routed[0].numbers().values.values;
        let power = weights.iter().map(|weight| weight * weight).sum::<f64>() + 1.0;
        let size = 2.0 * (weights.len().max(1) as f64 / power / hidden as f64).sqrt();
        let x = gaussian(if types[0] == E4M3 { BF16 } else { types[0] }, &[tokens, hidden], size);
        let biases = [(0, projections * intermediate, 1.0), (1, hidden, 10.0)]
            .map(|(at, cols, size)| Some(gaussian(self.biases[at]?, &[experts, cols], size)));
        let shared_weights =
            self.shared.and_then(|(.., dtype)| Some(gaussian(dtype?, &[tokens], 1.0)));
        Layer {
            model: *self,
            x: match types[0] {
                E4M3 => quantize(&x, Block::PerToken, false),
                _ => Factor { values: x, scales: None },
            },
            ids: Array::from_fn(types[1], &[tokens, top_k], |_| rng.usize(..experts + 2) as f64),
            weights: Array::from_fn(types[2], &[tokens, top_k], |_| 1.5 * rng.f64() - 0.25),
            routed,
            biases,
            shared,
            shared_weights,
        }
    }

    fn activate(&self, projected: &[f64]) -> Vec<f64> {
        let limit = self.limit.map_or(f64::INFINITY, f64::from);
        if self.activation == Activation::Relu2 {
            return projected.iter().map(|up| up.clamp(0.0, limit).powi(2)).collect();
        }
        let sigmoid = |x: f64| 0.5 + 0.5 * (x / 2.0).tanh();
        let bound = |x: f64, beta: f32| f64::from(beta) * (x / f64::from(beta)).tanh();
        let size = projected.len() / 2;
        let one = |col: usize| {
            let at = if self.interleaved { [2 * col, 2 * col + 1] } else { [col, size + col] };
            let gate = projected[at[usize::from(self.up_first)]].clamp(f64::NEG_INFINITY, limit);
            let up = projected[at[usize::from(!self.up_first)]].clamp(-limit, limit);
            match self.activation {
                Activation::SwiGlu => gate * sigmoid(gate) * up,
                Activation::SwiGluOai => gate * sigmoid(1.702 * gate) * (up + 1.0),
                Activation::GeGlu => gate * normal_probability(gate) * up,
                Activation::GeGluTanh => {
                    let inner = (2.0 / PI).sqrt() * (gate + 0.044715 * gate.powi(3));
                    0.5 * gate * (1.0 + inner.tanh()) * up
                }
                Activation::Situ { gate_beta, up_beta } => {
                    bound(gate, gate_beta) * sigmoid(gate) * bound(up, up_beta)
                }
                other => panic!("no oracle for {other:?}"),
            }
        };
        (0..size).map(one).collect()
    }
}

/// The Gaussian density's integral up to `x`, by its series about zero.
fn normal_probability(x: f64) -> f64 {
    let x = x.clamp(-9.0, 9.0);
    let terms = (1..200)
        .scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / (2.0 * PI).sqrt()
}

/// What becomes of a row before weights multiply it.
#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    Float(DType),
    Token,
    Mxfp8,
}

impl Rounding {
    fn before(weights: Format, chosen: Option<ferrogemm::Format>, tokens: DType) -> Self {
        match (chosen, weights.values, weights.scales) {
            (Some(ferrogemm::Format::MXFP8), ..) => Self::Mxfp8,
            (Some(_), ..) | (_, E4M3, Some((_, [_, 128..=usize::MAX]))) => Self::Token,
            (_, E4M3 | E5M2, _) => Self::Mxfp8,
            (_, dtype, None) => Self::Float(dtype),
            _ => Self::Float(if tokens == F16 { F16 } else { BF16 }),
        }
    }

    fn apply(self, row: &[f64]) -> Vec<f64> {
        let array = |dtype| Array::from_fn(dtype, &[1, row.len()], |col| row[col]);
        let microscaled = |block: &[f64]| {
            let amax = block.iter().fold(1e-30, |amax: f64, value| amax.max(value.abs()));
            let scale = (amax / 448.0).log2().ceil().exp2();
            Vec::from_iter(block.iter().map(|value| round(value / scale, E4M3) * scale))
        };
        match self {
            Self::Float(dtype) => array(dtype).values,
            Self::Token => quantize(&array(F32), Block::PerToken, false).scaled().values,
            Self::Mxfp8 => array(F32).values.chunks(32).flat_map(microscaled).collect(),
        }
    }
}

/// A model's numbers, which a test may edit.
pub struct Layer {
    pub model: Model,
    pub x: Factor,
    pub ids: Array,
    pub weights: Array,
    pub routed: [Coded; 2],
    pub biases: [Option<Array>; 2],
    shared: Option<[Coded; 2]>,
    shared_weights: Option<Array>,
}

/// Both weights as numbers, with what precedes each.
type Experts = [(Array, Rounding); 2];

impl Layer {
    fn experts(&self, weights: &[Coded; 2], chosen: Option<ferrogemm::Format>) -> Experts {
        let rounding =
            |weights: &Coded| Rounding::before(weights.format, chosen, self.model.types[0]);
        weights.each_ref().map(|weights| (weights.numbers().values, rounding(weights)))
    }

    /// One expert's result before it is rounded, and before its second bias.
    fn result(
        &self,
        experts: &Experts,
        [expert, token]: [usize; 2],
        weight: f64,
        bias: Option<&Array>,
    ) -> Vec<f64> {
        let multiply = |matrices: &Array, vector: Vec<f64>| {
            let of_row = |row| dot(matrices.row(expert, row), &vector);
            Vec::<f64>::from_iter((0..matrices.extents()[1]).map(of_row))
        };
        let [(gate_up, first), (down, second)] = experts;
        let x = match self.x.scales {
            Some(_) => self.x.scaled().row(0, token).to_vec(),
            None => first.apply(self.x.values.row(0, token)),
        };
        let mut projected = multiply(gate_up, x.iter().map(|value| value * weight).collect());
        for (col, value) in projected.iter_mut().enumerate() {
            *value += bias.map_or(0.0, |bias| bias.row(0, expert)[col]);
        }
        multiply(down, second.apply(&self.model.activate(&projected)))
    }

    /// Also returns whether any activation was quantized.
    fn expected(&self) -> (Array, bool) {
        let Model { tokens, top_k, experts, hidden, weights_on_input, .. } = self.model;
        let routed = self.experts(&self.routed, self.model.activation_format);
        let shared = self.shared.as_ref().map(|weights| self.experts(weights, None));
        let stored = if routed[1].1 == Rounding::Float(F16) { F16 } else { BF16 };
        let mut sums = vec![0.0; tokens * hidden];
        let mut add = |token: usize, weight: f64, result: Vec<f64>, bias: Option<&[f64]>| {
            for (col, value) in result.into_iter().enumerate() {
                let term = round(value, stored) + bias.map_or(0.0, |bias| bias[col]);
                sums[token * hidden + col] += weight * term;
            }
        };
        for (slot, (id, &weight)) in self.ids.values.iter().zip(&self.weights.values).enumerate() {
            let (token, expert) = (slot / top_k, (*id as usize).wrapping_sub(FIRST_EXPERT));
            if expert < experts {
                let [before, after] = if weights_on_input { [weight, 1.0] } else { [1.0, weight] };
                let result = self.result(&routed, [expert, token], before, self.biases[0].as_ref());
                add(token, after, result, self.biases[1].as_ref().map(|bias| bias.row(0, expert)));
            }
        }
        for (shared, token) in
            shared.iter().flat_map(|shared| (0..tokens).map(move |token| (shared, token)))
        {
            let weight = self.shared_weights.as_ref().map_or(1.0, |weights| weights.values[token]);
            add(token, weight, self.result(shared, [0, token], 1.0, None), None);
        }
        let quantizes =
            shared.iter().chain([&routed]).any(|[_, down]| !matches!(down.1, Rounding::Float(_)));
        (Array::from_fn(F32, &[tokens, hidden], |index| sums[index]), quantizes)
    }

    /// A few activations and results round the other way. Not requantizing would cost 2.6%.
    #[track_caller]
    pub fn check(&self, found: &Array) {
        let (expected, quantizes) = self.expected();
        let (overall, each) = if quantizes { (0.015, 0.15) } else { (0.002, 0.015) };
        self.assert_within(overall, each, found, &expected);
    }

    /// For FP16, whose rounding is fine enough to tell the two kinds of GeGLU apart.
    #[track_caller]
    pub fn check_closely(&self, found: &Array) {
        self.assert_within(1.5e-4, 1e-3, found, &self.expected().0);
    }

    #[track_caller]
    fn assert_within(&self, overall: f64, each: f64, found: &Array, expected: &Array) {
        let error = |found: &[f64], expected: &[f64]| {
            let pairs = found.iter().zip(expected).filter(|(a, b)| !(a.is_nan() && b.is_nan()));
            let (error, signal) = pairs.fold((0.0, 1e-30), |(error, signal), (a, b)| {
                (error + (a - b).powi(2), signal + b * b)
            });
            f64::sqrt(error / signal)
        };
        let whole = error(&found.values, &expected.values);
        assert!(whole <= overall, "the result is off by {whole:.1e}");
        for token in 0..self.model.tokens {
            let own = error(found.row(0, token), expected.row(0, token));
            assert!(own <= each, "token {token} is off by {own:.1e}");
        }
    }

    pub fn place(&self, stream: &Stream) -> PlacedLayer {
        let layout = self.model.layout;
        let input = |array: &Array| Placed::input(stream, array, layout);
        let pair = |pair: &[Coded; 2]| {
            pair.each_ref().map(|weights| weights.place(stream, [Layout::ROWS; 2]))
        };
        PlacedLayer {
            model: self.model,
            stream: stream.clone(),
            x: PlacedFactor::new(stream, &self.x, layout, layout),
            ids: input(&self.ids),
            weights: input(&self.weights),
            routed: pair(&self.routed),
            biases: self.biases.each_ref().map(|bias| bias.as_ref().map(input)),
            shared: self.shared.as_ref().map(pair),
            shared_weights: self.shared_weights.as_ref().map(input),
        }
    }
}

/// A layer's inputs on a device.
pub struct PlacedLayer {
    model: Model,
    stream: Stream,
    pub x: PlacedFactor,
    pub ids: Placed,
    pub weights: Placed,
    pub routed: [PlacedCoded; 2],
    pub biases: [Option<Placed>; 2],
    pub shared: Option<[PlacedCoded; 2]>,
    shared_weights: Option<Placed>,
}

impl PlacedLayer {
    pub fn moe(&self) -> Moe<'_> {
        let [gate_up, down] = self.routed.each_ref().map(PlacedCoded::operand);
        let (ids, weights) = (self.ids.tensor(), self.weights.tensor());
        self.with_options(Moe::new(self.x.operand(), ids, weights, gate_up, down))
    }

    pub fn with_options<'a>(&'a self, moe: Moe<'a>) -> Moe<'a> {
        let model = &self.model;
        let moe = moe
            .first_expert(FIRST_EXPERT)
            .total_experts(model.experts + 2)
            .activation(model.activation)
            .up_first(model.up_first)
            .interleaved(model.interleaved)
            .weights_on_input(model.weights_on_input);
        let moe = model.limit.into_iter().fold(moe, Moe::clamp);
        let moe = model.activation_format.into_iter().fold(moe, Moe::activation_format);
        let moe = self.biases[0].iter().map(Placed::tensor).fold(moe, Moe::gate_up_bias);
        let moe = self.biases[1].iter().map(Placed::tensor).fold(moe, Moe::down_bias);
        let moe = self.shared_weights.iter().map(Placed::tensor).fold(moe, Moe::shared_weights);
        self.shared
            .iter()
            .fold(moe, |moe, [first, second]| moe.shared_expert(first.operand(), second.operand()))
    }

    pub fn new_output(&self) -> Placed {
        let Model { tokens, hidden, layout, .. } = self.model;
        Placed::blank(&self.stream, F32, &[tokens, hidden], layout)
    }

    pub fn run(&self) -> Array {
        let mut out = self.new_output();
        self.moe().run(&self.stream, out.tensor_mut()).unwrap_or_else(|error| panic!("{error}"));
        out.read()
    }
}
