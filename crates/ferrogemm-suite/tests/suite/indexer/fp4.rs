//! FP4 queries and keys.

use ferrogemm::DType::{F32, I32, U8};
use ferrogemm::{IndexerKeys, IndexerLogits, Operand, PageTable, Tensor};
use ferrogemm_suite::{Array, Coded, Data, Format, Kind, Layout, Placed, Rng, Target};

const FORMAT: Format = Format::new(U8, I32, [1, 32]);
const HEADS: usize = 16;
const PAGE: usize = 16;
const KEYS: usize = 6 * PAGE;

/// Rows with a block of zeros under a huge scale, and with scales as far apart as stay exact.
fn rows(count: usize, size: usize, rng: &mut Rng) -> Coded {
    let mut coded = Coded::random(FORMAT, &[count, size], rng);
    let (blocks, scales) = (size / 32, &mut coded.scales.as_mut().unwrap().values);
    coded.values.values[size..][..32].fill(0.0);
    scales[blocks] = 2_f64.powi(90);
    coded.values.values[2 * size..][..32].fill(0.0);
    coded.values.values[2 * size] = 0.5;
    scales[2 * blocks..][..blocks].fill(2_f64.powi(-14));
    scales[2 * blocks] = 1.0;
    coded
}

fn viewed<'a>(placed: &'a Placed, shape: &[usize], strides: &[usize]) -> Tensor<'a> {
    placed.tensor().as_strided(0, shape, strides).unwrap()
}

pub fn fp4_inputs(target: &Target) {
    target.each([(128, "ranged"), (64, "paged"), (64, "csr")], |target, &(size, form)| {
        let is_paged = form != "ranged";
        let (stream, rng, bytes) = (&target.stream, &mut Rng::with_seed(0), size / 2);
        let (queries, mut keys) = (rows(4 * HEADS, size, rng), rows(KEYS, size, rng));
        keys.scales.as_mut().unwrap().values[7 * size / 32 + 1] = f64::NAN;
        let weights = Array::random(F32, &[4, HEADS], Data::Exact, rng);
        let ints = |shape: &[usize], values: &[usize]| {
            Placed::input(stream, &Array::from_fn(I32, shape, |at| values[at] as f64), Layout::ROWS)
        };
        let (table, lengths) =
            ([4, 0, 5, 0, 2, 1], [47, 48, if form == "csr" { 18 } else { 0 }, 19]);
        let csr = [&[0, 3, 5][..], &table, &[16, 3]].map(|part| ints(&[part.len()], part));
        let [q, stored] = [&queries, &keys].map(|side| side.place(stream, [Layout::ROWS; 2]));
        let (q_words, key_words) = (q.scales.as_ref().unwrap(), stored.scales.as_ref().unwrap());

        let pages = stored
            .values
            .initial
            .values
            .chunks(PAGE * bytes)
            .zip(key_words.initial.values.chunks(PAGE));
        let cache = pages.flat_map(|(values, words)| {
            let scales = words.iter().flat_map(|&word| (word as i32).to_le_bytes().map(f64::from));
            values.iter().copied().chain(scales)
        });
        let cache = Array { dtype: U8, shape: vec![KEYS, bytes + 4], values: cache.collect() };
        let cache = Placed::input(stream, &cache, Layout::ROWS);
        let (starts, ends, listed) =
            (ints(&[4], &[0; 4]), ints(&[4], &lengths), ints(&[2, 3], &table));
        let (q, indexer_keys) = if is_paged {
            let values = viewed(
                &q.values,
                &[2, 2, HEADS, bytes],
                &[2 * HEADS * bytes, HEADS * bytes, bytes, 1],
            );
            let cache = viewed(
                &cache,
                &[KEYS / PAGE, PAGE, 1, bytes + 4],
                &[PAGE * (bytes + 4), bytes + 4, 1, 1],
            );
            (
                Operand::scaled(values, viewed(q_words, &[2, 2, HEADS], &[2 * HEADS, HEADS, 1])),
                IndexerKeys::from_page_table(
                    cache,
                    match form {
                        "csr" => {
                            PageTable::csr(csr[0].tensor(), csr[1].tensor(), Some(csr[2].tensor()))
                        }
                        _ => PageTable::dense(listed.tensor(), viewed(&ends, &[2, 2], &[2, 1])),
                    },
                ),
            )
        } else {
            let values = viewed(&q.values, &[4, HEADS, bytes], &[HEADS * bytes, bytes, 1]);
            (
                Operand::scaled(values, viewed(q_words, &[4, HEADS], &[HEADS, 1])),
                IndexerKeys::ranged(
                    stored.values.tensor(),
                    key_words.tensor(),
                    starts.tensor(),
                    ends.tensor(),
                ),
            )
        };
        let placed_weights = Placed::input(stream, &weights, Layout::PADDED_COLUMNS);
        let mut out = Placed::blank(stream, F32, &[4, KEYS], Layout::ROWS);
        IndexerLogits::new(q, placed_weights.tensor(), indexer_keys)
            .run(stream, out.tensor_mut())
            .unwrap();

        let (queries, keys) = (queries.numbers().values, keys.numbers().values);
        for (index, &found) in out.read().values.iter().enumerate() {
            let (row, col) = (index / KEYS, index % KEYS);
            if col >= lengths[row] {
                assert_eq!(found, f64::NEG_INFINITY);
                continue;
            }
            let key =
                if is_paged { table[row / 2 * 3 + col / PAGE] * PAGE + col % PAGE } else { col };
            let (mut expected, mut magnitude) = (0.0, 0.0);
            for (head, weight) in weights.row(0, row).iter().enumerate() {
                let terms = queries
                    .row(0, row * HEADS + head)
                    .iter()
                    .zip(keys.row(0, key))
                    .map(|(q, k)| q * k);
                expected += weight * terms.clone().sum::<f64>().clamp(0.0, f64::INFINITY);
                magnitude += weight.abs() * terms.map(f64::abs).sum::<f64>();
            }
            // FP8 tensor cores drop what is 2^-14 of a sum.
            let bits = if target.kind == Kind::Gpu { 6 } else { 20 };
            let agrees = (found - expected).abs() <= magnitude / f64::from(1 << bits);
            assert!(
                agrees || (found.is_nan() && expected.is_nan()),
                "{found} at {row}, {col} should be {expected}"
            );
        }
    });
}
