//! A mixture-of-experts layer for tests, and its result in float64.

use ferrogemm::DType::{self, BF16, E4M3, F32, I32};
use ferrogemm::{Block, Moe, Stream};
use ferrogemm_suite::oracle::{dot, quantize, round};
use ferrogemm_suite::{
    Array, Data, Factor, Layout, Placed, PlacedFactor, Rng, Scaling, Target, forcing,
};

/// Exact data needs a hidden size of 128 or more. Its gates are so large that their sigmoid is one,
/// and each of its outputs copies one activation, so that no device rounds differently.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub tokens: usize,
    pub top_k: usize,
    pub experts: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub first_expert: usize,
    pub total_experts: usize,
    /// Of the tokens, the ids, the routing weights and the output.
    pub types: [DType; 4],
    pub layouts: [Layout; 4],
    pub expert_layout: Layout,
    pub expert_scaling: Scaling,
    pub up_first: bool,
    pub limit: Option<f32>,
    /// The name of a forced chain of kernels.
    pub chain: Option<&'static str>,
    pub data: Data,
    pub seed: u64,
}

impl Case {
    pub fn new([tokens, top_k, experts]: [usize; 3], [hidden, intermediate]: [usize; 2]) -> Self {
        Self {
            tokens,
            top_k,
            experts,
            hidden,
            intermediate,
            first_expert: 0,
            total_experts: experts,
            types: [BF16, I32, F32, BF16],
            layouts: [Layout::ROWS; 4],
            expert_layout: Layout::ROWS,
            expert_scaling: Scaling::Block,
            up_first: false,
            limit: None,
            chain: None,
            data: Data::Exact,
            seed: 0,
        }
    }

    pub fn in_every_chain(self) -> [Self; 4] {
        ["fused", "unfused", "gathering", "short"].map(|chain| Self { chain: Some(chain), ..self })
    }

    pub fn check(target: &Target, case: &Self) {
        let layer = case.generate();
        layer.check(&layer.place(&target.stream).run());
    }

    pub fn generate(&self) -> Layer {
        let &Self { tokens, top_k, experts, hidden, intermediate, types, data, .. } = self;
        let rng = &mut Rng::with_seed(self.seed);
        let mut matrices = |rows, cols| {
            Factor::random(E4M3, &[experts, rows, cols], self.expert_scaling, data, rng)
        };
        let (mut gate_up, mut down) =
            (matrices(2 * intermediate, hidden), matrices(hidden, intermediate));
        let mut x = Array::random(F32, &[tokens, hidden], Data::Gaussian, rng);
        if data == Data::Exact {
            // A largest value of 7 gives a block a power of two for its scale.
            x = Array::from_fn(F32, &x.shape, |index| {
                let [_, token, col] = x.position(index);
                f64::from(
                    if col % 128 == 0 { 7 } else { rng.u8(1..=7) } << ((token + col / 128) % 3),
                )
            });
            for (index, value) in gate_up.values.values.iter_mut().enumerate() {
                if (index / hidden / intermediate % 2 == 1) == self.up_first {
                    *value = value.abs().max(1.0);
                }
            }
            for row in down.values.values.chunks_mut(intermediate.max(1)) {
                row.fill(0.0);
                row[rng.usize(..intermediate)] = if rng.bool() { 1.0 } else { -1.0 };
            }
            // Keeps the result within FP16's range.
            down.scales.as_mut().unwrap().values.iter_mut().for_each(|scale| *scale /= 65536.0);
        } else {
            x.values.iter_mut().for_each(|value| *value /= (hidden as f64).sqrt());
        }
        let unquantized = if types[0] == E4M3 { BF16 } else { types[0] };
        let x = Array::from_fn(unquantized, &x.shape, |index| x.values[index]);
        Layer {
            case: *self,
            x: if types[0] == E4M3 {
                quantize(&x, Block::PerToken, false)
            } else {
                Factor { values: x, scales: None }
            },
            ids: Array::from_fn(types[1], &[tokens, top_k], |_| {
                rng.usize(..self.total_experts.max(1)) as f64
            }),
            weights: Array::from_fn(types[2], &[tokens, top_k], |_| rng.f64() - 0.25),
            gate_up,
            down,
        }
    }
}

/// A case's numbers, which a test may edit.
pub struct Layer {
    pub case: Case,
    pub x: Factor,
    pub ids: Array,
    pub weights: Array,
    pub gate_up: Factor,
    pub down: Factor,
}

fn apply(matrices: &Array, expert: usize, vector: &[f64]) -> Vec<f64> {
    (0..matrices.shape[1]).map(|row| round(dot(matrices.row(expert, row), vector), F32)).collect()
}

impl Layer {
    fn activate(&self, projected: &[f64]) -> Array {
        let Case { intermediate, up_first, limit, .. } = self.case;
        let (first, second) = projected.split_at(intermediate);
        let (gates, ups) = if up_first { (second, first) } else { (first, second) };
        let limit = limit.map_or(f64::INFINITY, f64::from);
        let activated = Array::from_fn(F32, &[1, intermediate], |col| {
            let gate = gates[col].clamp(f64::NEG_INFINITY, limit);
            round(gate / (1.0 + (-gate).exp()), F32) * ups[col].clamp(-limit, limit)
        });
        quantize(&activated, Block::PerToken, false).scaled()
    }

    pub fn expected(&self) -> Array {
        let Case { tokens, hidden, experts, first_expert, types, .. } = self.case;
        let x = match self.x.scales {
            Some(_) => self.x.scaled(),
            None => quantize(&self.x.values, Block::PerToken, false).scaled(),
        };
        let (gate_up, down) = (self.gate_up.scaled(), self.down.scaled());
        let mut sums = vec![0.0; tokens * hidden];
        for (slot, (id, weight)) in self.ids.values.iter().zip(&self.weights.values).enumerate() {
            let (token, expert) = (slot / self.case.top_k, id - first_expert as f64);
            if (0.0..experts as f64).contains(&expert) {
                let activated = self.activate(&apply(&gate_up, expert as usize, x.row(0, token)));
                let result = apply(&down, expert as usize, &activated.values);
                for (sum, value) in sums[token * hidden..].iter_mut().zip(result) {
                    *sum = round(*sum + weight * round(value, BF16), F32);
                }
            }
        }
        Array::from_fn(types[3], &[tokens, hidden], |index| sums[index])
    }

    /// With Gaussian data a few activations round the other way. Not requantizing costs 2.6%.
    #[track_caller]
    pub fn check(&self, found: &Array) {
        let expected = self.expected();
        if self.case.data == Data::Exact {
            return found.assert_equals(&expected);
        }
        let is_within = |share: f64, found: &[f64], expected: &[f64]| {
            let error: f64 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
            error <= share * share * expected.iter().map(|value| value * value).sum::<f64>()
        };
        assert!(is_within(0.012, &found.values, &expected.values), "the result is off");
        for token in 0..self.case.tokens {
            assert!(
                is_within(0.08, found.row(0, token), expected.row(0, token)),
                "token {token} is off"
            );
        }
    }

    pub fn place(&self, stream: &Stream) -> PlacedLayer {
        let Case { layouts, expert_layout, .. } = self.case;
        let products =
            stream.settings().forced().map(|plan| format!("_{plan}")).unwrap_or_default();
        let plan = self.case.chain.map(|chain| format!("{chain}{products}"));
        PlacedLayer {
            case: self.case,
            stream: forcing(stream, plan),
            x: PlacedFactor::new(stream, &self.x, layouts[0], layouts[2]),
            ids: Placed::input(stream, &self.ids, layouts[1]),
            weights: Placed::input(stream, &self.weights, layouts[2]),
            gate_up: PlacedFactor::new(stream, &self.gate_up, expert_layout, layouts[1]),
            down: PlacedFactor::new(stream, &self.down, expert_layout, layouts[1]),
        }
    }
}

/// A layer's inputs on a device.
pub struct PlacedLayer {
    case: Case,
    stream: Stream,
    pub x: PlacedFactor,
    pub ids: Placed,
    pub weights: Placed,
    pub gate_up: PlacedFactor,
    pub down: PlacedFactor,
}

impl PlacedLayer {
    pub fn moe(&self) -> Moe<'_> {
        let (case, ids, weights) = (&self.case, self.ids.tensor(), self.weights.tensor());
        let moe =
            Moe::new(self.x.operand(), ids, weights, self.gate_up.operand(), self.down.operand())
                .first_expert(case.first_expert)
                .total_experts(case.total_experts)
                .up_first(case.up_first);
        case.limit.map_or(moe, |limit| moe.clamp(limit))
    }

    pub fn new_output(&self) -> Placed {
        let Case { tokens, hidden, types, layouts, .. } = self.case;
        Placed::blank(&self.stream, types[3], &[tokens, hidden], layouts[3])
    }

    pub fn run(&self) -> Array {
        let mut out = self.new_output();
        self.moe().run(&self.stream, out.tensor_mut()).unwrap_or_else(|error| panic!("{error}"));
        out.read()
    }
}
