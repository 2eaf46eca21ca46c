//! One call of the gated delta net, and the same recurrence in float64.

use ferrogemm::DType::{self, BF16, F16, F32, I32, I64};
use ferrogemm::{DeltaGates, GatedDeltaNet, Stream, Tensor, TensorMut};
use ferrogemm_suite::{Array, Layout, Placed, Rng};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    /// Ready gates, with decays slow enough that the first token still shows at the end.
    Lasting,
    /// Gates from a projection, and heads whose memories differ.
    Raw,
    /// Short keys that are not normalized.
    Plain,
    /// Slow decays, between which some leave nothing.
    Forgetting,
    /// One key throughout, no decay, and beta near 1.
    Repeating,
}

/// Which states are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Storing {
    /// The last, in the sequence's own slot, of which the second is padding.
    InPlace,
    /// The last, in another pool. The first sequence starts from zero.
    Elsewhere,
    /// Those after so many tokens, each in its own slot of the same pool.
    StepSlots(usize),
    /// The same along an axis of another pool.
    StepAxis(usize),
    Nothing,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub lengths: Vec<usize>,
    /// Otherwise the lengths are equal. Ragged batches have a token of NaN at either end.
    pub is_ragged: bool,
    pub heads: [usize; 2],
    pub size: usize,
    pub dtype: DType,
    pub data: Data,
    pub storing: Storing,
    pub inputs: Layout,
    pub outputs: Layout,
    pub states: Layout,
}

struct Arrays {
    query: Array,
    key: Array,
    value: Array,
    gates: [Array; 2],
    gate_weights: [Array; 2],
    /// Both pools are `[slots * heads, V, K]`.
    pool: Array,
    other_pool: Array,
    offsets: Vec<usize>,
    slots: Vec<i64>,
    initial_slots: Vec<i64>,
}

/// The shape and strides of a view whose first axis is split, into `inner` and what that leaves.
fn split(view: &Tensor<'_>, inner: &[usize]) -> (Vec<usize>, Vec<usize>) {
    let (mut shape, mut strides) = (view.shape().to_vec(), view.strides().to_vec());
    for &size in inner.iter().rev() {
        shape.splice(..1, [shape[0] / size, size]);
        strides.insert(0, strides[0] * size);
    }
    (shape, strides)
}

fn view<'a>(placed: &'a Placed, inner: &[usize]) -> Tensor<'a> {
    let (shape, strides) = split(&placed.tensor(), inner);
    placed.tensor().as_strided(0, &shape, &strides).unwrap()
}

fn view_mut<'a>(placed: &'a mut Placed, inner: &[usize]) -> TensorMut<'a> {
    let (shape, strides) = split(&placed.tensor(), inner);
    placed.tensor_mut().as_strided(0, &shape, &strides).unwrap()
}

impl Case {
    pub fn ragged(lengths: &[usize]) -> Self {
        Self {
            lengths: lengths.to_vec(),
            is_ragged: true,
            heads: [1, 2],
            size: 128,
            dtype: BF16,
            data: Data::Lasting,
            storing: Storing::InPlace,
            inputs: Layout::ROWS,
            outputs: Layout::ROWS,
            states: Layout::ROWS,
        }
    }

    pub fn dense(sequences: usize, tokens: usize) -> Self {
        Self { is_ragged: false, ..Self::ragged(&vec![tokens; sequences]) }
    }

    fn arrays(&self) -> Arrays {
        let Self { heads: [key_heads, heads], size, dtype, data, .. } = *self;
        let (rng, sequences) = (&mut Rng::with_seed(7), self.lengths.len());
        let mut offsets = vec![usize::from(self.is_ragged)];
        self.lengths.iter().for_each(|length| offsets.push(offsets[offsets.len() - 1] + length));
        let (live, tokens) = (offsets[0]..offsets[sequences], offsets[0] + offsets[sequences]);
        let mut by_token = |dtype, row: &[usize], draw: &dyn Fn(usize, f64) -> f64| {
            let width: usize = row.iter().product();
            Array::from_fn(dtype, &[&[tokens], row].concat(), |at| {
                if live.contains(&(at / width)) { draw(at, rng.f64()) } else { f64::NAN }
            })
        };
        let query = by_token(dtype, &[key_heads, size], &|_, x| 2.0 * x - 1.0);
        let key = by_token(dtype, &[key_heads, size], &|at, x| match data {
            Data::Repeating => (at % size % 5) as f64 - 1.5,
            Data::Plain => (2.0 * x - 1.0) / (size as f64).sqrt(),
            _ => 2.0 * x - 0.8,
        });
        let value = by_token(dtype, &[heads, size], &|_, x| 2.0 * x - 1.0);
        let decay =
            by_token(if data == Data::Raw { dtype } else { F32 }, &[heads], &|at, x| match data {
                Data::Raw => 8.0 * x - 4.0,
                Data::Repeating => 0.0,
                Data::Forgetting => {
                    *[-1e30, f64::NEG_INFINITY, -90.0, -9.0].get(at % 47).unwrap_or(&-x)
                }
                _ => -4.0 * x / tokens as f64,
            });
        let beta = by_token(if dtype == F32 { F16 } else { dtype }, &[heads], &|_, x| match data {
            Data::Raw => 8.0 * x - 4.0,
            Data::Repeating => 1.0 - x / 64.0,
            _ => x * (200.0 / tokens as f64).min(1.0),
        });
        let gate_weights = [
            Array::from_fn(F32, &[heads], |head| [-5.0, 1.0, -2.0][head % 3]),
            Array::from_fn(BF16, &[heads], |_| rng.f64()),
        ];

        let steps = if let Storing::StepSlots(steps) = self.storing { steps } else { 1 };
        let count = sequences * steps + 1;
        let mut slots: Vec<i64> = (1..count as i64).rev().collect();
        if let Some(padding) = slots.get_mut(1) {
            *padding = if self.is_ragged { -1 } else { count as i64 };
        }
        let mut initial_slots: Vec<i64> = slots.chunks(steps).map(|row| row[steps - 1]).collect();
        if self.storing == Storing::Elsewhere {
            initial_slots.rotate_left(1);
            initial_slots[0] = -1 << 32;
        }
        let other_slots = match self.storing {
            Storing::Elsewhere => count,
            Storing::StepAxis(steps) => count * steps,
            _ => 0,
        };
        let [pool, other_pool] = [count, other_slots]
            .map(|slots| Array::from_fn(F32, &[slots * heads, size, size], |_| rng.f64() - 0.5));
        let gates = [decay, beta];
        Arrays {
            query,
            key,
            value,
            gates,
            gate_weights,
            pool,
            other_pool,
            offsets,
            slots,
            initial_slots,
        }
    }

    /// The results and both pools.
    pub fn run(&self, stream: &Stream) -> [Array; 3] {
        self.run_with_offsets(stream, None)
    }

    pub fn run_with_offsets(&self, stream: &Stream, offsets: Option<&[i64]>) -> [Array; 3] {
        let (arrays, heads) = (self.arrays(), self.heads[1]);
        let place = |array| Placed::input(stream, array, self.inputs);
        let indices = |dtype, values: &[i64]| {
            let array = Array::from_fn(dtype, &[values.len()], |at| values[at] as f64);
            Placed::input(stream, &array, Layout::SPACED)
        };
        let [query, key, value] = [&arrays.query, &arrays.key, &arrays.value].map(place);
        let [gates, weights] =
            [&arrays.gates, &arrays.gate_weights].map(|it| it.each_ref().map(place));
        let own_offsets = Vec::from_iter(arrays.offsets.iter().map(|&offset| offset as i64));
        let offsets =
            offsets.map_or_else(|| indices(I32, &own_offsets), |given| indices(I64, given));
        let (slots, initial_slots) =
            (indices(I32, &arrays.slots), indices(I64, &arrays.initial_slots));
        let mut out = Placed::blank(stream, self.dtype, &arrays.value.shape, self.outputs);
        let [mut pool, mut other] =
            [&arrays.pool, &arrays.other_pool].map(|it| Placed::output(stream, it, self.states));

        let tokens = if self.is_ragged || self.lengths[0] == 1 { &[] } else { &self.lengths[..1] };
        let [first, second] = gates.each_ref().map(|gate| view(gate, tokens));
        let [a_log, dt_bias] = weights.each_ref().map(Placed::tensor);
        let gates = match self.data {
            Data::Raw => DeltaGates::Raw { a: first, b: second, a_log, dt_bias },
            _ => DeltaGates::Ready { g: first, beta: second },
        };
        let [query, key, value] = [&query, &key, &value].map(|it| view(it, tokens));
        let mut net = GatedDeltaNet::new(query, key, value, gates).slots(slots.tensor());
        net = if self.data == Data::Plain { net.scale(0.5) } else { net.normalize(true) };
        if self.is_ragged {
            net = net.offsets(offsets.tensor());
        }
        let results = view_mut(&mut out, tokens);
        match self.storing {
            Storing::InPlace => net.run(stream, results, view_mut(&mut pool, &[heads])),
            Storing::Elsewhere => net
                .initial_states(view(&pool, &[heads]))
                .initial_slots(initial_slots.tensor())
                .run(stream, results, view_mut(&mut other, &[heads])),
            Storing::StepSlots(steps) => net
                .slots(view(&slots, &[steps]))
                .initial_slots(initial_slots.tensor())
                .run(stream, results, view_mut(&mut pool, &[heads])),
            Storing::StepAxis(steps) => net.initial_states(view(&pool, &[heads])).run(
                stream,
                results,
                view_mut(&mut other, &[steps, heads]),
            ),
            Storing::Nothing => {
                net.initial_states(view(&pool, &[heads])).run_without_update(stream, results)
            }
        }
        .unwrap();
        [out, pool, other].map(|placed| placed.read())
    }

    /// What [`Case::run`] would give without any rounding.
    fn exact(&self) -> [Vec<f64>; 3] {
        let (arrays, [key_heads, heads], size) = (self.arrays(), self.heads, self.size);
        let mut out = vec![f64::NAN; arrays.value.values.len()];
        let mut pools = [arrays.pool.values.clone(), arrays.other_pool.values.clone()];
        let dot = |left: &[f64], right: &[f64]| {
            let (mut sum, mut at) = (0.0, 0);
            while at < size {
                (sum, at) = (sum + left[at] * right[at], at + 1);
            }
            sum
        };
        let is_plain = self.data == Data::Plain;
        let scale = if is_plain { 0.5 } else { (size as f64).sqrt().recip() };
        for index in 0..self.lengths.len() * heads {
            let (sequence, head) = (index / heads, index % heads);
            let place = |slot: i64| {
                let start = (usize::try_from(slot).ok()? * heads + head) * size * size;
                Some(start..start + size * size)
            };
            let mut store = |pool: usize, slot, state: &[f64]| {
                if let Some(target) = place(slot).and_then(|range| pools[pool].get_mut(range)) {
                    target.copy_from_slice(state);
                }
            };
            let first =
                place(arrays.initial_slots[sequence]).and_then(|at| arrays.pool.values.get(at));
            let mut state = first.map_or(vec![0.0; size * size], <[f64]>::to_vec);
            for (step, token) in
                (arrays.offsets[sequence]..arrays.offsets[sequence + 1]).enumerate()
            {
                let [query, key] = [&arrays.query, &arrays.key].map(|array| {
                    let row = array.row(token, head / (heads / key_heads));
                    let norm = if is_plain { 1.0 } else { (dot(row, row) + 1e-6).sqrt() };
                    Vec::from_iter(row.iter().map(|x| x / norm))
                });
                let [mut g, mut beta] =
                    arrays.gates.each_ref().map(|it| it.values[token * heads + head]);
                if self.data == Data::Raw {
                    let [a_log, dt_bias] = arrays.gate_weights.each_ref().map(|it| it.values[head]);
                    (g, beta) =
                        (-a_log.exp() * (g + dt_bias).exp().ln_1p(), 1.0 / (1.0 + (-beta).exp()));
                }
                let (decay, key) = (g.exp(), &key[..]);
                for (index, row) in state.chunks_mut(size).enumerate() {
                    let at = (token * heads + head) * size + index;
                    let (delta, mut col) =
                        (beta * (arrays.value.values[at] - decay * dot(row, key)), 0);
                    while col < size {
                        (row[col], col) = (decay * row[col] + delta * key[col], col + 1);
                    }
                    out[at] = scale * dot(row, &query);
                }
                match self.storing {
                    Storing::StepSlots(steps) if step < steps => {
                        store(0, arrays.slots[sequence * steps + step], &state);
                    }
                    Storing::StepAxis(steps) if step < steps => {
                        store(1, arrays.slots[sequence] * steps as i64 + step as i64, &state);
                    }
                    _ => {}
                }
            }
            match self.storing {
                Storing::InPlace => store(0, arrays.slots[sequence], &state),
                Storing::Elsewhere => store(1, arrays.slots[sequence], &state),
                _ => {}
            }
        }
        let [pool, other_pool] = pools;
        [out, pool, other_pool]
    }

    /// Bounds the relative error of each row of results and of each state, in roundings to the type.
    /// With none, states must be as good as FP32 makes them.
    pub fn check(&self, stream: &Stream, roundings: f64) {
        let rounding = match self.dtype {
            BF16 => 0.5_f64.powi(9),
            F16 => 0.5_f64.powi(12),
            _ => 0.0,
        };
        let (row, state) = (self.size, self.size * self.size);
        let parts = [
            ("result", row, roundings + 1.5),
            ("state", state, roundings),
            ("copy", state, roundings),
        ];
        for ((found, exact), (name, len, roundings)) in
            self.run(stream).iter().zip(self.exact()).zip(parts)
        {
            let squares = |values: &[f64]| values.iter().map(|x| x * x).sum::<f64>();
            let live = || exact.chunks(len).filter(|part| !part[0].is_nan());
            let usual = live().map(squares).sum::<f64>() / live().count() as f64;
            for (index, (found, exact)) in
                found.values.chunks(len).zip(exact.chunks(len)).enumerate()
            {
                if exact[0].is_nan() {
                    assert!(found.iter().all(|x| x.is_nan()), "{name} {index} is of no sequence");
                    continue;
                }
                let errors =
                    Vec::from_iter(found.iter().zip(exact).map(|(found, exact)| found - exact));
                // A row can be small by cancellation.
                let size = if len == row { squares(exact).max(usual) } else { squares(exact) };
                let (error, bound) =
                    (squares(&errors).sqrt(), (roundings * rounding + 2e-5) * size.sqrt());
                assert!(
                    error <= bound,
                    "{name} {index} is off by {:.2} times its bound",
                    error / bound
                );
            }
        }
    }
}
