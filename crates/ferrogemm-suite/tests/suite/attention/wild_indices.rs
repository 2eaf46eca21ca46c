//! Offsets, lengths and page numbers that must not lead outside the tensors.

use ferrogemm::Causal::BottomRight;
use ferrogemm::DType::{BF16, F16, I32, I64};
use ferrogemm::{Attention, DType, LatentAttention, PageTable, PagedAttention};
use ferrogemm_suite::{Array, Layout, Placed, Rng, Target};

use super::case::{JOINED, LATENT};
use super::streams;

/// The simulator and the canaries show an access outside. Any average of ones is one.
pub fn bad_offsets_stay_inside(target: &Target) {
    let offsets: [(DType, [f64; 5]); 4] = [
        (I32, [0.0, 90.0, 10.0, 150.0, 3.0]),
        (I32, [-2147483648.0, -1.0, 70.0, 2147483647.0, 151.0]),
        (I64, [-9e18, 20.0, 4294967297.0, 9e18, 0.0]),
        (I64, [150.0, 100.0, 50.0, 0.0, 150.0]),
    ];
    target.each(0..offsets.len(), |target, &index| {
        for stream in streams(target, None) {
            let stream = &stream;
            let ones = Placed::input(stream, &Array::filled(F16, &[150, 1, 64], 1.0), Layout::ROWS);
            let [of_queries, of_keys] = [index, (index + 1) % offsets.len()].map(|index| {
                let (dtype, values) = offsets[index];
                Placed::input(
                    stream,
                    &Array { dtype, shape: vec![5], values: values.into() },
                    Layout::ROWS,
                )
            });
            let mut out =
                Placed::output(stream, &Array::filled(F16, &[150, 1, 64], 0.0), Layout::ROWS);
            let attention =
                Attention::new(ones.tensor(), ones.tensor(), ones.tensor()).causal(BottomRight);
            attention
                .ragged(of_queries.tensor(), of_keys.tensor())
                .run(stream, out.tensor_mut())
                .unwrap();
            assert!(out.read().values.iter().all(|value| [0.0, 1.0].contains(value)));
        }
    });
}

/// The same for every kind of table, in caches of five pages and of none.
pub fn wild_tables_stay_inside(target: &Target) {
    const TOKENS: usize = 4;
    let integers = [
        0.0,
        1.0,
        2.0,
        3.0,
        4.0,
        5.0,
        9.0,
        17.0,
        80.0,
        -1.0,
        2147483647.0,
        -2147483648.0,
        4294967297.0,
        -9e18,
    ];
    target.each(0..18, |target, &seed| {
        let (is_latent, pages) = (seed % 3 == 2, if seed >= 14 { 0 } else { 5 });
        let [size, value_size] = if is_latent { [JOINED, LATENT] } else { [128; 2] };
        for stream in streams(target, None) {
            let rng = &mut Rng::with_seed(seed);
            let [entries, lengths, page_offsets, query_offsets] =
                [&[TOKENS, 9][..], &[TOKENS], &[TOKENS + 1], &[TOKENS + 1]].map(|shape| {
                    let dtype = rng.choice([I32, I64]).unwrap();
                    let array = Array::from_fn(dtype, shape, |_| rng.choice(integers).unwrap());
                    Placed::input(&stream, &array, Layout::ROWS)
                });
            let [query, cache] = [[TOKENS, 8, size], [pages, 16, size]].map(|shape| {
                Placed::input(&stream, &Array::filled(BF16, &shape, 1.0), Layout::ROWS)
            });
            let [query, cache, entries, lengths, page_offsets, query_offsets] =
                [&query, &cache, &entries, &lengths, &page_offsets, &query_offsets]
                    .map(Placed::tensor);
            let cache =
                cache.as_strided(0, &[pages, 16, 1, size], &[16 * size, size, 0, 1]).unwrap();
            let flat = entries.as_strided(0, &[TOKENS * 9], &[1]).unwrap();
            let table = match seed % 2 {
                0 => PageTable::dense(entries, lengths),
                _ => PageTable::csr(page_offsets, flat, rng.bool().then_some(lengths)),
            };
            let zeros = Array::filled(BF16, &[TOKENS, 8, value_size], 0.0);
            let mut placed = Placed::output(&stream, &zeros, Layout::ROWS);
            let (out, paged) =
                (placed.tensor_mut(), PagedAttention::new(query, cache, cache, table));
            match seed % 9 {
                2 => LatentAttention::sparse(query, cache, entries, 0.01)
                    .counts(lengths)
                    .run(&stream, out),
                5 => LatentAttention::paged(query, cache, table, 0.01).run(&stream, out),
                8 => LatentAttention::paged(query, cache, table, 0.01)
                    .query_offsets(query_offsets)
                    .run(&stream, out),
                0 | 1 => paged.run(&stream, out),
                _ => paged.query_offsets(query_offsets).run(&stream, out),
            }
            .unwrap();
            let found = placed.read();
            let wrong = found.values.iter().position(|value| ![0.0, 1.0].contains(value));
            assert_eq!(wrong.map(|at| (found.position(at), found.values[at])), None);
        }
    });
}
