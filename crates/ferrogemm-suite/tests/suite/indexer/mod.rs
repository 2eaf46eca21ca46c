//! Indexer logits and their top k, against float64.

mod case;
mod csr;
mod fp4;
mod mxfp8;

use case::{Case, Form, Paging};
use csr::{bad_csr_tables, csr_tables, wild_csr_tables};
use ferrogemm::DType::{BF16, F16, F32, I32, I64};
use ferrogemm::{Error, IndexerKeys, IndexerLogits, IndexerTopK};
use ferrogemm_suite::{Array, Data, Kind, Layout, Placed, Rng, Target, Test, tests};
use fp4::fp4_inputs;
use mxfp8::{mxfp8_inputs, mxfp8_top_k};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => ranged_keys, paged_keys, rows_grouped_by_ids, random_sizes_and_strides,
            indices_outside_the_keys, nothing_to_score, ones_give_2048, gaussian_data,
            a_nan_spoils_only_its_row, fp4_inputs, mxfp8_inputs, mxfp8_top_k,
            top_k_with_ties, top_k_in_chunks, top_k_of_extreme_logits, top_k_of_long_rows,
            csr_tables, wild_csr_tables, bad_csr_tables, bad_arguments;
        Kind::KERNELS => bits_do_not_depend_on_the_division;
        // On a GPU, other tests load kernels at the same time.
        &[Kind::Sim] => batch_sizes_share_one_kernel;
    ]
}

fn check(target: &Target, case: &Case) {
    let inputs = case.generate();
    let expected = inputs.expected_logits();
    inputs.place(&target.stream).logits(&expected.shape).assert_equals(&expected);
}

fn causal(rows: usize, keys: usize) -> Form {
    Form::Ranged(keys, (keys - rows..keys).map(|last| [0, last as i32 + 1]).collect())
}

fn scattered(rows: usize, keys: usize, longest: i32, rng: &mut Rng) -> Form {
    let mut range = |_| {
        let start = rng.i32(0..keys as i32);
        [start, start + rng.i32(-2..longest)]
    };
    Form::Ranged(keys, (0..rows).map(&mut range).collect())
}

fn paged(page: usize, next_n: usize, lengths: &[i32]) -> Form {
    Form::Paged(Paging::new(page, next_n, lengths))
}

fn random_lengths(count: usize, longest: i32, rng: &mut Rng) -> Vec<i32> {
    (0..count).map(|_| rng.i32(-longest / 4..=longest).max(0)).collect()
}

/// More keys than fill every block's ring twice.
fn many_keys(target: &Target) -> usize {
    if target.kind == Kind::Gpu { 250_000 } else { 16_000 }
}

/// A few cases for the paths that run no others by default.
pub fn one_of_each_loader(target: &Target) {
    let cases = [
        Case::new(64, 128, causal(13, 900)),
        Case::new(64, 128, paged(64, 1, &[9000, 0, 64, 1, 129])),
        Case { output: BF16, ..Case::new(24, 64, paged(5, 6, &[300, 7, 140])) },
    ];
    target.each(cases, check);
}

fn ranged_keys(target: &Target) {
    let rng = &mut Rng::with_seed(1);
    let small = |form| Case::new(8, 32, form);
    let cases = [
        Case::new(64, 128, causal(20, 333)),
        Case { output: BF16, fill: false, ..Case::new(32, 64, scattered(30, 500, 200, rng)) },
        Case { relative_cols: Some(90), ..Case::new(128, 128, scattered(7, 300, 140, rng)) },
        Case { layout: Layout::SPACED, ..small(causal(1, 70)) },
        small(causal(2, many_keys(target))),
        // More tiles than the warps of a block survey in one step.
        Case { relative_cols: Some(9), ..Case::new(1, 32, scattered(6500, 40, 12, rng)) },
    ];
    target.each(cases, check);
}

fn paged_keys(target: &Target) {
    let rng = &mut Rng::with_seed(2);
    let long = many_keys(target) as i32;
    let by_sequence = Paging { per_sequence: true, ..Paging::new(128, 7, &[300, 4, 0, 129]) };
    let cases = [
        Case::new(64, 128, paged(64, 1, &[700, 0, 64, 1, 129])),
        Case { fill: false, ..Case::new(64, 128, paged(64, 2, &[300, 301, 0, 5, 200, 17])) },
        Case { output: BF16, ..Case::new(32, 64, paged(32, 4, &random_lengths(12, 300, rng))) },
        Case { sliced_queries: true, ..Case::new(50, 32, Form::Paged(by_sequence)) },
        Case { relative_cols: Some(300), ..Case::new(8, 32, paged(256, 1, &[513, 255])) },
        Case::new(8, 32, paged(16, 1, &[long, 3, long / 3])),
        Case::new(8, 32, paged(48, 1, &random_lengths(600, 70, rng))),
        Case::new(8, 64, paged(7, 2, &[100, 99, 7, 8])),
        Case::new(16, 128, Form::Paged(Paging { gap: 4, ..Paging::new(64, 1, &[200, 65]) })),
    ];
    target.each(cases, check);
}

fn with_ids(rows: usize, rng: &mut Rng) -> Form {
    let runs = (0..).flat_map(|run| vec![run % 3; [1, 3, 15, 2, 6][run as usize % 5]]);
    let ids = Some(runs.take(rows).collect());
    Form::Paged(Paging { ids, ..Paging::new(64, 1, &random_lengths(rows, 200, rng)) })
}

fn rows_grouped_by_ids(target: &Target) {
    let rng = &mut Rng::with_seed(3);
    let cases = [
        Case::new(64, 32, with_ids(23, rng)),
        Case::new(8, 32, with_ids(70, rng)),
        Case { indices: I64, layout: Layout::SPACED, ..Case::new(8, 32, with_ids(9, rng)) },
    ];
    target.each(cases, check);
}

fn random_sizes_and_strides(target: &Target) {
    let rng = &mut Rng::with_seed(4);
    let case = |index: usize| {
        let (next_n, page) = (rng.usize(1..6), [1, 16, 24, 32, 64, 80, 192][rng.usize(..7)]);
        let paging = Paging {
            gap: [0, 16, 4096][rng.usize(..3)],
            per_sequence: rng.bool(),
            ..Paging::new(page, next_n, &random_lengths(2 * next_n, 260, rng))
        };
        let is_paged = index.is_multiple_of(2);
        let form = if is_paged { Form::Paged(paging) } else { scattered(11, 260, 200, rng) };
        Case {
            output: [F32, BF16, F16][rng.usize(..3)],
            relative_cols: rng.bool().then(|| rng.usize(1..300)),
            fill: rng.bool(),
            layout: Layout::random(rng),
            out_layout: Layout::random(rng),
            sliced_queries: rng.bool(),
            ..Case::new(rng.usize(1..=128), 32 << rng.usize(..3), form)
        }
    };
    target.each_or_half((0..if target.kind == Kind::Sim { 8 } else { 16 }).map(case), check);
}

fn indices_outside_the_keys(target: &Target) {
    let bounds = [i32::MIN, -1, 0, 70, 100, 101, i32::MAX];
    let ranges = bounds.iter().flat_map(|&start| bounds.map(|end| [start, end])).collect();
    let paging = Paging { listed: 5, wild: true, ..Paging::new(16, 1, &bounds) };
    let forms = [
        Form::Ranged(100, ranges),
        Form::Paged(Paging { per_sequence: true, next_n: 3, ..paging.clone() }),
        Form::Paged(paging),
    ];
    let cases = [I32, I64]
        .map(|indices| forms.clone().map(|form| Case { indices, ..Case::new(8, 32, form) }));
    target.each_or_half(cases.into_iter().flatten(), |target, case| {
        check(target, case);
        check_top_k(target, case, 20, usize::MAX);
    });
}

fn nothing_to_score(target: &Target) {
    let forms = [
        Form::Paged(Paging { listed: 2, ..Paging::new(16, 1, &[0; 32]) }),
        Form::Paged(Paging { listed: 0, ..Paging::new(16, 1, &[5, 6]) }),
        paged(16, 1, &[]),
        Form::Ranged(0, vec![[0, 4]; 3]),
        Form::Ranged(50, vec![[9, 9]; 500]),
        Form::Ranged(50, Vec::new()),
    ];
    let case = |form| Case { relative_cols: Some(40), ..Case::new(8, 32, form) };
    target.each(forms.map(case), |target, case| {
        check(target, case);
        check_top_k(target, case, 3, usize::MAX);
    });
}

fn ones_give_2048(target: &Target) {
    let mut inputs = Case::new(16, 128, paged(16, 3, &[38, 39, 40, 1, 2, 3])).generate();
    for array in [&mut inputs.q, &mut inputs.weights, &mut inputs.vectors] {
        array.values.fill(1.0);
    }
    inputs.keys.iter_mut().flatten().for_each(|(_, scale)| *scale = 1.0);
    let inside = |index: usize| index % 48 < inputs.seen[index / 48].len();
    let expected =
        Array::from_fn(F32, &[6, 48], |at| if inside(at) { 2048.0 } else { f64::NEG_INFINITY });
    inputs.place(&target.stream).logits(&[6, 48]).assert_equals(&expected);
}

fn a_nan_spoils_only_its_row(target: &Target) {
    let mut inputs = Case::new(8, 32, causal(5, 70)).generate();
    inputs.q.values[2 * 8 * 32 + 77] = f64::NAN;
    let expected = inputs.expected_logits();
    assert!(expected.row(0, 2)[0].is_nan());
    inputs.place(&target.stream).logits(&expected.shape).assert_equals(&expected);
}

fn gaussian_data(target: &Target) {
    target.each(
        [causal(8, 200), paged(64, 1, &[300, 200]), paged(64, 2, &[99, 100])],
        |target, form| {
            let inputs =
                Case { data: Data::Gaussian, ..Case::new(64, 128, form.clone()) }.generate();
            let expected = inputs.expected_logits();
            let found = inputs.place(&target.stream).logits(&expected.shape);
            let live =
                found.values.iter().zip(&expected.values).filter(|(_, right)| right.is_finite());
            let (error, size) = live.fold((0.0, 0.0), |(error, size), (found, right)| {
                (error + (found - right).powi(2), size + right.powi(2))
            });
            assert!((error / size).sqrt() < 3e-4, "{}", (error / size).sqrt());
        },
    );
}

/// The same rows as one sequence or several, which take different kernels, and on any number of SMs.
fn bits_do_not_depend_on_the_division(target: &Target) {
    let logits = |next_n: usize, sm_limit| {
        let form = Form::Paged(Paging::new(64, 6, &[300; 6]));
        let inputs = Case { data: Data::Gaussian, ..Case::new(32, 32, form) }.generate();
        let mut settings = target.stream.settings();
        settings.sm_limit = sm_limit;
        let stream = target.stream.clone().with_settings(settings);
        let placed = inputs.place(&stream);
        let batch = 6 / next_n;
        let q = placed.q().as_strided(0, &[batch, next_n, 32, 32], &[next_n * 1024, 1024, 32, 1]);
        let table = placed.parts[0].tensor().as_strided(0, &[batch, 5], &[0, 1]).unwrap();
        let lengths = placed.parts[1].tensor().as_strided(0, &[batch, next_n], &[0, 0]).unwrap();
        let keys = IndexerKeys::paged(placed.cache(), table, lengths);
        let mut out = Placed::blank(&stream, F32, &[6, 300], Layout::ROWS);
        let logits = IndexerLogits::new(q.unwrap(), placed.weights.tensor(), keys);
        logits.run(&stream, out.tensor_mut()).unwrap();
        out.read()
    };
    let first = logits(6, None);
    assert!(first.values.iter().all(|logit| logit.is_finite()));
    for (next_n, sm_limit) in [(6, Some(1)), (2, Some(3)), (1, None)] {
        logits(next_n, sm_limit).assert_equals(&first);
    }
}

fn batch_sizes_share_one_kernel(target: &Target) {
    for rows in [1, 2, 13, 40] {
        check(target, &Case::new(8, 32, causal(rows, 3 * rows)));
        check(target, &Case::new(8, 32, paged(16, 1, &vec![2 * rows as i32; rows])));
        assert_eq!(target.gpu.as_ref().unwrap().loaded_kernels(), 2);
    }
}

fn check_top_k(target: &Target, case: &Case, k: usize, scratch_bytes: usize) {
    let inputs = case.generate();
    let placed = inputs.place(&target.stream);
    for physical in [false, true] {
        placed.top_k(k, physical, scratch_bytes).assert_equals(&inputs.expected_top_k(k, physical));
    }
}

/// The keys repeat a few hundred logits, so the cut nearly always falls within a tie.
fn top_k_with_ties(target: &Target) {
    let cases = [
        (paged(16, 1, &[9000, 2048, 2049, 7]), 2048),
        (scattered(5, 900, 700, &mut Rng::with_seed(5)), 100),
        (causal(2, 300), 1),
        (causal(3, 50), 1500),
    ];
    target.each(cases, |target, (form, k)| {
        let case = Case { out_layout: Layout::COLUMNS, ..Case::new(8, 32, form.clone()) };
        check_top_k(target, &case, *k, usize::MAX);
    });
}

fn top_k_in_chunks(target: &Target) {
    let rng = &mut Rng::with_seed(6);
    let by_sequence =
        Form::Paged(Paging { per_sequence: true, ..Paging::new(16, 3, &[96, 40, 2]) });
    let cases = [
        (scattered(7, 96, 90, rng), 96 * 3),
        (by_sequence.clone(), 96 * 2),
        (by_sequence, 96 * 7),
        (with_ids(7, rng), 256 * 3),
    ];
    target.each(cases, |target, (form, logits)| {
        let case = Case { layout: Layout::PADDED_ROWS, ..Case::new(8, 32, form.clone()) };
        check_top_k(target, &case, 30, 4 * logits);
    });
}

/// Checks one row whose keys' scales are its logits.
fn check_top_k_of(target: &Target, logits: &[f32], ks: &[usize]) {
    let mut inputs = Case::new(1, 32, causal(1, logits.len())).generate();
    inputs.q.values.fill(1.0);
    inputs.vectors.values.fill(1.0);
    inputs.weights.values.fill(1.0 / 32.0);
    inputs.keys = logits.iter().map(|&logit| Some((0, logit.into()))).collect();
    let placed = inputs.place(&target.stream);
    for &k in ks {
        placed.top_k(k, false, usize::MAX).assert_equals(&inputs.expected_top_k(k, false));
    }
}

/// Both zeros, infinities, NaN, and neighbours that differ in their last bit or in a middle one.
fn top_k_of_extreme_logits(target: &Target) {
    let rng = &mut Rng::with_seed(8);
    let rare = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, -f32::NAN, f32::MAX, -1e-30];
    let logit = |_| {
        let close = f32::from_bits(1_f32.to_bits() + (rng.u32(..64) << [0, 12][rng.usize(..2)]));
        [rare[rng.usize(..8)], close, -close][rng.usize(..3)]
    };
    let logits: Vec<_> = (0..10_001).map(logit).collect();
    check_top_k_of(target, &logits[..600], &[5, 70, 150, 260, 330, 450, 599]);
    check_top_k_of(target, &logits, &[5, 1000, 4500]);
}

/// The kernel narrows a long row down by a sample, which some of these mislead.
fn top_k_of_long_rows(target: &Target) {
    let patterns = ["even", "rising", "negative", "equal", "only the sample is high"];
    target.each(patterns, |target, &pattern| {
        let rng = &mut Rng::with_seed(9);
        let logit = |at: usize| match pattern {
            "even" => rng.f32(),
            "rising" => rng.f32() + at as f32 / 3000.0,
            "negative" => -1000.0 - rng.f32(),
            "equal" => f32::NEG_INFINITY,
            _ => rng.f32() + f32::from(at % 40 < 8),
        };
        check_top_k_of(target, &(0..20_483).map(logit).collect::<Vec<_>>(), &[2048]);
    });
}

fn bad_arguments(target: &Target) {
    let stream = &target.stream;
    let ranged = Case::new(8, 32, causal(2, 32)).generate().place(stream);
    let paged = Case::new(8, 32, paged(16, 2, &[31, 32])).generate().place(stream);
    let [values, scales, starts, ends] = [0, 1, 2, 3].map(|part| ranged.parts[part].tensor());
    let [table, lengths] = [0, 1].map(|part| paged.parts[part].tensor());
    let (q, steps, weights, cache) =
        (ranged.q(), paged.q(), ranged.weights.tensor(), paged.cache());
    let narrow_heads = q.as_strided(0, &[2, 8, 16], &[256, 32, 1]).unwrap();
    let split_pages = cache.as_strided(0, &[2, 8, 1, 36], &[576, 72, 36, 1]).unwrap();
    let odd_pages = cache.as_strided(2, &[2, 16, 1, 36], &[576, 36, 36, 1]).unwrap();
    let (in_rows, in_pages) = (IndexerKeys::ranged, IndexerKeys::paged);
    let calls = [
        ("q", narrow_heads, weights, ranged.keys()),
        ("q", q, weights, paged.keys()),
        ("q", weights, weights, ranged.keys()),
        ("weights", q, weights.t(), ranged.keys()),
        ("values", q, weights, in_rows(q, scales, starts, ends)),
        ("scales", q, weights, in_rows(values, weights, starts, ends)),
        ("starts", q, weights, in_rows(values, scales, scales, ends)),
        ("ends", q, weights, in_rows(values, scales, starts, table)),
        ("cache", steps, weights, in_pages(values, table, lengths)),
        ("cache", steps, weights, in_pages(split_pages, table, lengths)),
        ("block_table", steps, weights, in_pages(cache, table.t(), lengths)),
        ("lengths", steps, weights, in_pages(cache, table, ends)),
        ("sequence_ids", steps, weights, paged.keys().sequence_ids(ends)),
    ];
    let refused = |result| match result {
        Err(Error::InvalidArgument { argument, .. }) => argument,
        other => panic!("{other:?}"),
    };
    let mut logits = Placed::blank(stream, F32, &[2, 32], Layout::ROWS);
    let mut chosen = Placed::output(stream, &Array::filled(I32, &[2, 32], 5.0), Layout::ROWS);
    for (name, q, weights, keys) in calls {
        let result = IndexerLogits::new(q, weights, keys).run(stream, logits.tensor_mut());
        assert_eq!(refused(result), name);
        let result = IndexerTopK::new(q, weights, keys).run(stream, chosen.tensor_mut());
        assert_eq!(refused(result), name);
    }
    if target.kind != Kind::Cpu {
        let odd = IndexerLogits::new(steps, weights, in_pages(odd_pages, table, lengths));
        assert_eq!(refused(odd.run(stream, logits.tensor_mut())), "cache");
    }
    let scoring = IndexerLogits::new(q, weights, ranged.keys());
    assert_eq!(refused(scoring.run(stream, logits.tensor_mut().t())), "out");
    assert_eq!(refused(scoring.run(stream, chosen.tensor_mut())), "out");
    let starved = IndexerTopK::new(q, weights, ranged.keys()).scratch_bytes(127);
    assert_eq!(refused(starved.run(stream, chosen.tensor_mut())), "scratch_bytes");
    logits.read().assert_equals(&logits.initial);
    chosen.read().assert_equals(&chosen.initial);
}
