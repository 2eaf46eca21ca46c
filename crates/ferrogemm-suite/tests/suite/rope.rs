//! RoPE against float64, and appends against RoPE and the CPU.

use ferrogemm::DType::{self, BF16, E4M3, F16, F32, I32, I64, U8};
use ferrogemm::{Format, KvCache, Rope, Tensor, TensorMut};
use ferrogemm_suite::{Array, Data, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::faults::{assert_blames, assert_lacks_kernel};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => heads_match_float64, paged_caches_get_the_turned_keys, bad_calls_are_refused;
        Kind::KERNELS => scaled_caches_get_the_bytes_of_the_cpu, positions_may_come_from_the_previous_kernel;
    ]
}

const EPS: f32 = 0.01;
const POSITIONS: usize = 6;

fn random(dtype: DType, shape: &[usize], seed: u64) -> Array {
    Array::random(dtype, shape, Data::Gaussian, &mut Rng::with_seed(seed))
}

/// Some lie outside `0..count`, and one of those is inside it but for its upper half.
fn indices(dtype: DType, tokens: usize, count: usize) -> Array {
    let wide = if dtype == I64 { 4294967299.0 } else { 2147483647.0 };
    let choices = [count as f64 - 1.0, 0.0, -1.0, 2.0, wide, 1.0, count as f64];
    Array::from_fn(dtype, &[tokens], |at| choices[at % choices.len()])
}

fn alias(placed: &Placed) -> TensorMut<'_> {
    // SAFETY: the memory is writable, and the call allows or refuses the overlap.
    unsafe { TensorMut::assume_writable(placed.tensor()) }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: usize,
    /// Heads and their size.
    query: [usize; 2],
    key: [usize; 2],
    rotary: usize,
    /// Of the heads, the table and the positions.
    types: [DType; 3],
    weight: Option<DType>,
    interleaved: bool,
    is_last: bool,
    layout: Layout,
}

const LLAMA: Case = Case {
    tokens: 7,
    query: [5, 128],
    key: [2, 128],
    rotary: 128,
    types: [BF16, F32, I64],
    weight: None,
    interleaved: false,
    is_last: false,
    layout: Layout::ROWS,
};

impl Case {
    fn assert_turned(&self, found: &Array, [x, weight, table, positions]: [&Array; 4]) {
        let ([_, heads, size], half) = (x.extents(), self.rotary / 2);
        let half_step = match x.dtype {
            BF16 => 0.5_f64.powi(8),
            F16 => 0.5_f64.powi(11),
            _ => 0.0,
        };
        for (index, (found, row)) in
            found.values.chunks(size).zip(x.values.chunks(size)).enumerate()
        {
            let mut exact = row.to_vec();
            if self.weight.is_some() {
                let mean = row.iter().map(|x| x * x).sum::<f64>() / size as f64;
                for (x, weight) in exact.iter_mut().zip(&weight.values) {
                    *x *= (1.0 + weight) / (mean + f64::from(EPS)).sqrt();
                }
            }
            let position = positions.values[index / heads];
            let angle = |col: usize| match (0.0..POSITIONS as f64).contains(&position) {
                true => table.row(0, position as usize)[col],
                false => f64::NAN,
            };
            let turned = &mut exact[if self.is_last { size - self.rotary } else { 0 }..];
            for pair in 0..half {
                let [a, b] =
                    if self.interleaved { [2 * pair, 2 * pair + 1] } else { [pair, half + pair] };
                let (cos, sin) = (angle(pair), angle(half + pair));
                [turned[a], turned[b]] =
                    [turned[a] * cos - turned[b] * sin, turned[a] * sin + turned[b] * cos];
            }
            for (found, exact) in found.iter().zip(exact) {
                let is_near = (found - exact).abs() <= exact.abs() * half_step + 1e-5;
                assert!(is_near || (found.is_nan() && exact.is_nan()), "{found} is not {exact}");
            }
        }
    }
}

fn heads_match_float64(target: &Target) {
    let latent = Case { rotary: 64, is_last: true, interleaved: true, ..LLAMA };
    let cases = [
        LLAMA,
        Case { tokens: 0, ..LLAMA },
        Case { key: [0, 128], layout: Layout::PADDED_ROWS, ..LLAMA },
        Case { tokens: 700, query: [17, 64], key: [0, 64], rotary: 64, ..LLAMA },
        Case {
            query: [3, 256],
            key: [1, 80],
            rotary: 32,
            types: [F16, F16, I32],
            weight: Some(F32),
            ..LLAMA
        },
        Case { query: [2, 576], key: [1, 64], weight: Some(BF16), ..latent },
        Case { query: [1, 1024], key: [2, 512], rotary: 512, types: [F32, BF16, I32], ..LLAMA },
        Case {
            query: [3, 77],
            key: [1, 43],
            rotary: 42,
            weight: Some(F16),
            layout: Layout::COLUMNS,
            ..latent
        },
        Case { query: [9, 96], key: [1, 96], rotary: 24, layout: Layout::SPACED, ..LLAMA },
    ];
    target.each(cases, |target, case| {
        let (stream, Case { tokens, types: [dtype, angle, index], layout, .. }) =
            (&target.stream, *case);
        let place = |array: Array| Placed::input(stream, &array, layout);
        let table = place(random(angle, &[POSITIONS, case.rotary], 1));
        let positions = place(indices(index, tokens, POSITIONS));
        let [(query, of_query), (key, of_key)] =
            [(case.query, 2), (case.key, 3)].map(|([heads, size], seed)| {
                let x =
                    Placed::output(stream, &random(dtype, &[tokens, heads, size], seed), layout);
                (x, place(random(case.weight.unwrap_or(F32), &[size], seed + 2)))
            });
        let mut rope = Rope::new(query.tensor(), key.tensor(), table.tensor(), positions.tensor())
            .interleaved(case.interleaved)
            .rotate_last(case.is_last);
        if case.weight.is_some() {
            rope = rope
                .query_norm(of_query.tensor(), EPS)
                .key_norm(of_key.tensor(), EPS)
                .norm_offset(1.0);
        }
        let mut key_out = Placed::blank(stream, dtype, &key.initial.shape, Layout::ROWS);
        rope.run(stream, alias(&query), key_out.tensor_mut()).unwrap();
        for (out, x, weight) in [(&query, &query, &of_query), (&key_out, &key, &of_key)] {
            case.assert_turned(&out.read(), [x, weight, &table, &positions].map(|it| &it.initial));
        }
    });
}

/// Three pages of two slots, from `[6, heads, size]`.
fn pages(cache: &mut Placed, heads_first: bool) -> TensorMut<'_> {
    let [_, heads, size] = cache.initial.extents();
    let (shape, strides) = match heads_first {
        true => ([3, heads, 2, size], [2 * heads * size, size, heads * size, 1]),
        false => ([3, 2, heads, size], [2 * heads * size, heads * size, size, 1]),
    };
    cache.tensor_mut().as_strided(0, &shape, &strides).unwrap()
}

fn paged_caches_get_the_turned_keys(target: &Target) {
    let cases = [
        ([BF16, BF16, I32], [128, 128], false, Layout::PADDED_ROWS),
        ([F16, E4M3, I64], [192, 128], true, Layout::ROWS),
        ([BF16, E4M3, I32], [64, 64], false, Layout::ODD_OFFSET),
    ];
    target.each(
        cases,
        |target, &([dtype, stored, index], [size, value_size], heads_first, layout)| {
            let stream = &target.stream;
            let place = |array: Array| Placed::input(stream, &array, layout);
            let [query, key, value] = [[7, 4, size], [7, 3, size], [7, 3, value_size]]
                .map(|shape| place(random(dtype, &shape, shape[1] as u64)));
            let (table, weight) =
                (place(random(F32, &[POSITIONS, 64], 1)), place(random(dtype, &[size], 2)));
            let positions = place(Array::from_fn(index, &[7], |at| (at % POSITIONS) as f64));
            let slots = place(indices(index, 7, 6));
            let rope = Rope::new(query.tensor(), key.tensor(), table.tensor(), positions.tensor())
                .key_norm(weight.tensor(), EPS);
            let blank =
                |like: &Placed| Placed::blank(stream, dtype, &like.initial.shape, Layout::ROWS);
            let [mut query_out, mut key_out, mut fused_out] = [&query, &key, &query].map(blank);
            rope.run(stream, query_out.tensor_mut(), key_out.tensor_mut()).unwrap();

            let scales = [0.25, 2.0];
            for is_fused in [true, false] {
                let [mut keys, mut values] = [size, value_size].map(|size| {
                    Placed::output(stream, &random(stored, &[6, 3, size], 5), Layout::ROWS)
                });
                let new = if heads_first { KvCache::heads_first } else { KvCache::paged };
                let cache = new(pages(&mut keys, heads_first), pages(&mut values, heads_first))
                    .scales(scales[0], scales[1]);
                let (at, values_in) = (slots.tensor(), Some(value.tensor()));
                match is_fused {
                    true => {
                        rope.run_and_append(stream, fused_out.tensor_mut(), cache, at, values_in)
                    }
                    false => cache.append(stream, at, key_out.tensor(), values_in),
                }
                .unwrap();
                for ((cache, new), scale) in
                    [(keys, key_out.read()), (values, value.initial.clone())].iter().zip(scales)
                {
                    let width = new.values.len() / 7;
                    cache.read().assert_equals(&Array::from_fn(
                        stored,
                        &cache.initial.shape,
                        |at| match slots
                            .initial
                            .values
                            .iter()
                            .position(|&slot| slot == (at / width) as f64)
                        {
                            Some(token) => {
                                new.values[token * width + at % width] / f64::from(scale)
                            }
                            None => cache.initial.values[at],
                        },
                    ));
                }
            }
            fused_out.read().assert_equals(&query_out.read());
        },
    );
}

/// Python's tests give the CPU's bytes to the real attention and indexer.
fn scaled_caches_get_the_bytes_of_the_cpu(target: &Target) {
    let cases = [
        (None, 64, 656, true, Layout::ROWS),
        (Some(Format::FP8_ROW), 64, 68, true, Layout::ROWS),
        (Some(Format::FP8_ROW), 128, 132, false, Layout::SPACED),
        (Some(Format::MXFP8), 32, 36, false, Layout::ROWS),
        (Some(Format::MXFP4), 128, 68, false, Layout::ROWS),
    ];
    target.each(cases, |target, &(format, size, bytes, power_of_two, layout)| {
        let [found, expected] = [&target.stream, &ferrogemm::Stream::cpu()].map(|stream| {
            let place = |array: Array| Placed::input(stream, &array, layout);
            let (key, value) =
                (place(random(BF16, &[7, size], 1)), place(random(BF16, &[7, 512], 2)));
            let slots = place(indices(I64, 7, 6));
            let mut stored =
                Placed::output(stream, &Array::filled(U8, &[6, 1, bytes], 7.0), Layout::ROWS);
            let (cache, value) = match format {
                Some(format) => (KvCache::indexer(pages(&mut stored, false), format), None),
                None => (KvCache::latent(pages(&mut stored, false), None), Some(value.tensor())),
            };
            cache
                .power_of_two(power_of_two)
                .append(stream, slots.tensor(), key.tensor(), value)
                .unwrap();
            stored.read()
        });
        found.assert_equals(&expected);
    });
}

/// The kernel guesses its positions while the previous one may still be writing them.
fn positions_may_come_from_the_previous_kernel(target: &Target) {
    let stream = &target.stream;
    let place = |array: Array| Placed::input(stream, &array, Layout::ROWS);
    let (x, table) =
        (place(random(BF16, &[7, 2, 128], 1)), place(random(F32, &[POSITIONS, 128], 2)));
    let logits = place(random(F32, &[7, POSITIONS], 3));
    let mut chosen = Placed::output(stream, &Array::filled(I32, &[7, 1], 3.0), Layout::ROWS);
    let mut weights = Placed::blank(stream, F32, &[7, 1], Layout::ROWS);
    let [mut query, mut key] =
        [(); 2].map(|()| Placed::blank(stream, BF16, &[7, 2, 128], Layout::ROWS));
    ferrogemm::Route::softmax(logits.tensor())
        .run(stream, chosen.tensor_mut(), weights.tensor_mut())
        .unwrap();
    let positions = chosen.tensor().as_strided(0, &[7], &[1]).unwrap();
    let rope = Rope::new(x.tensor(), x.tensor(), table.tensor(), positions);
    rope.run(stream, query.tensor_mut(), key.tensor_mut()).unwrap();
    LLAMA.assert_turned(&key.read(), [&x.initial, &x.initial, &table.initial, &chosen.read()]);
}

fn bad_calls_are_refused(target: &Target) {
    let stream = &target.stream;
    let blank = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let [x, out, other] = [(); 3].map(|()| blank(BF16, &[4, 1, 64]));
    let (table, indices, weight) = (blank(F32, &[3, 64]), blank(I32, &[4]), blank(F32, &[64]));
    let (query, table, indices, weight) =
        (x.tensor(), table.tensor(), indices.tensor(), weight.tensor());
    fn part<'a>(tensor: Tensor<'a>, shape: &[usize]) -> Tensor<'a> {
        tensor.as_strided(0, shape, &vec![0; shape.len()]).unwrap()
    }
    let rope = Rope::new(query, query, table, indices);
    for (name, rope) in [
        ("query", Rope::new(indices, query, table, indices)),
        ("query", Rope::new(part(query, &[4]), query, table, indices)),
        ("key", Rope::new(query, part(table, &[4, 1, 64]), table, indices)),
        ("table", Rope::new(query, query, part(table, &[3, 63]), indices)),
        ("table", Rope::new(query, query, part(table, &[3, 66]), indices)),
        ("table", Rope::new(query, query, part(table, &[3, 0]), indices)),
        ("positions", Rope::new(query, query, table, part(indices, &[3]))),
        ("positions", Rope::new(query, query, table, part(table, &[4]))),
        ("query_weight", rope.query_norm(table, EPS)),
        ("value_weight", rope.value_norm(weight, EPS)),
        ("eps", rope.key_norm(weight, -1.0)),
        ("offset", rope.norm_offset(f32::NAN)),
    ] {
        assert_blames(rope.run(stream, alias(&out), alias(&other)), name);
    }
    assert_blames(rope.run(stream, alias(&x), alias(&out)), "query_out");
    assert_blames(rope.run(stream, alias(&out), alias(&out)), "key_out");
    let vast = part(query, &[4, 1, 1032]);
    assert_lacks_kernel(
        Rope::new(vast, query, table, indices).run(stream, alias(&out), alias(&other)),
        "query",
    );

    let [keys, values] = [(); 2].map(|()| blank(BF16, &[6, 1, 64]));
    let (bytes, scaled) = (blank(U8, &[6, 1, 68]), blank(U8, &[6, 1, 656]));
    fn paged(cache: &Placed) -> TensorMut<'_> {
        let [slots, _, size] = cache.initial.extents();
        alias(cache).as_strided(0, &[slots / 2, 2, 1, size], &[2 * size, size, size, 1]).unwrap()
    }
    let gqa = || KvCache::paged(paged(&keys), paged(&values));
    let (indexer, latent) = (
        || KvCache::indexer(paged(&bytes), Format::FP8_ROW),
        || KvCache::latent(paged(&scaled), None),
    );
    let (value, wide) = (Some(query), Some(part(query, &[4, 512])));
    for (name, cache, slots, key, value) in [
        ("slots", gqa(), part(indices, &[3]), query, value),
        ("key", gqa(), indices, part(query, &[4, 2, 64]), value),
        ("value", gqa(), indices, query, None),
        ("value", gqa(), indices, query, wide),
        ("value", indexer(), indices, query, value),
        ("value", latent(), indices, query, value),
        ("key_cache", KvCache::paged(alias(&keys), paged(&values)), indices, query, value),
        ("key_cache", KvCache::paged(paged(&x), paged(&out)), indices, query, value),
        ("value_cache", KvCache::paged(paged(&keys), paged(&keys)), indices, query, value),
        ("value_cache", KvCache::paged(paged(&keys), paged(&out)), indices, query, value),
        ("cache", KvCache::indexer(paged(&bytes), Format::MXFP4), indices, query, None),
        ("cache_scale", gqa().scales(1.0, 0.0), indices, query, value),
        ("cache_scale", indexer().scales(2.0, 2.0), indices, query, None),
        ("cache_scale", latent().scales(2.0, 2.0), indices, query, wide),
        ("power_of_two", gqa().power_of_two(true), indices, query, value),
    ] {
        assert_blames(cache.append(stream, slots, key, value), name);
    }
    let cache = KvCache::paged(paged(&out), paged(&other));
    assert_blames(rope.run_and_append(stream, alias(&out), cache, indices, value), "key_cache");
}
