//! The gated delta net against a float64 recurrence.

mod case;
mod refusals;

use case::{Case, Data, Storing};
use ferrogemm::DType::{F16, F32};
use ferrogemm::Stream;
use ferrogemm_suite::{Kind, Layout, Target, Test, tests};
use refusals::{bad_calls_are_refused, other_head_sizes_lack_kernels};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => few_tokens_match_float64, prefill_matches_float64, wild_offsets_stay_in_bounds,
            invariant_bits_ignore_layouts, bad_calls_are_refused;
        Kind::KERNELS => a_sequence_is_prepared_beside_its_scan, cut_sequences_match_float64, other_head_sizes_lack_kernels;
        &[Kind::Gpu] => large_batches_match_float64;
    ]
}

/// Chunks round the state, two matrices and two intermediate results.
const CHUNKED_ROUNDINGS: f64 = 4.0;

fn with(target: &Target, change: impl FnOnce(&mut ferrogemm::Settings)) -> Stream {
    let mut settings = target.stream.settings();
    change(&mut settings);
    target.stream.clone().with_settings(settings)
}

fn few_tokens_match_float64(target: &Target) {
    let small = |case| Case { size: 64, dtype: F32, ..case };
    let cases = [
        Case { heads: [2, 4], data: Data::Raw, inputs: Layout::PADDED_ROWS, ..Case::dense(2, 1) },
        Case { storing: Storing::StepSlots(3), ..Case::ragged(&[4, 2, 0]) },
        small(Case { storing: Storing::StepAxis(2), data: Data::Plain, ..Case::dense(3, 3) }),
        small(Case { storing: Storing::Elsewhere, ..Case::ragged(&[1, 0, 0, 2]) }),
        small(Case { storing: Storing::Nothing, data: Data::Raw, ..Case::dense(2, 2) }),
        small(Case { data: Data::Forgetting, outputs: Layout::SPACED, ..Case::ragged(&[37, 17]) }),
        small(Case { data: Data::Repeating, ..Case::dense(1, 20) }),
        small(Case::ragged(&[])),
    ];
    target.each(cases, |target, case| case.check(&target.stream, 0.0));
}

/// Checks the device's own path and the portable one.
fn check_chunked(target: &Target, plan: Option<&str>, cases: &[Case]) {
    let paths = if target.kind == Kind::Cpu { &[false][..] } else { &[false, true] };
    let items = cases.iter().flat_map(|case| paths.iter().map(move |&portable| (case, portable)));
    target.each_or_half(items, |target, &(case, portable)| {
        // What each token adds to a state is then rounded, and all but the last cancel.
        let roundings = CHUNKED_ROUNDINGS * if case.data == Data::Repeating { 8.0 } else { 1.0 };
        let stream = with(target, |settings| {
            settings.portable = portable;
            settings.force(plan);
        });
        case.check(&stream, roundings);
    });
}

fn prefill_matches_float64(target: &Target) {
    let small = |case| Case { size: 64, dtype: F16, heads: [1, 1], ..case };
    let by_head = Layout { interleaved: true, ..Layout::ROWS };
    check_chunked(
        target,
        None,
        &[
            Case { data: Data::Raw, inputs: Layout::PADDED_ROWS, ..Case::ragged(&[70, 1, 0]) },
            Case { heads: [1, 1], data: Data::Repeating, ..Case::dense(1, 128) },
            small(Case { storing: Storing::Elsewhere, ..Case::ragged(&[64, 0, 330, 9]) }),
            small(Case { data: Data::Forgetting, ..Case::dense(2, 75) }),
            small(Case { data: Data::Plain, storing: Storing::Nothing, ..Case::dense(1, 70) }),
            Case { heads: [1, 5], inputs: Layout::ODD_OFFSET, ..small(Case::dense(1, 30)) },
            Case { heads: [2, 2], inputs: Layout::COLUMNS, ..small(Case::dense(2, 30)) },
            Case { heads: [2, 2], inputs: by_head, outputs: by_head, ..small(Case::dense(1, 66)) },
            small(Case { states: Layout::COLUMNS, ..Case::ragged(&[5; 35]) }),
        ],
    );
}

fn cut_sequences_match_float64(target: &Target) {
    let long = Case { size: 64, dtype: F16, heads: [1, 1], ..Case::ragged(&[40, 130, 3, 400]) };
    check_chunked(target, Some("cut"), &[long]);
}

fn a_sequence_is_prepared_beside_its_scan(target: &Target) {
    let case = Case { size: 64, dtype: F16, heads: [1, 1], ..Case::ragged(&[600]) };
    // One block then prepares, in several rounds.
    case.check(&with(target, |settings| settings.sm_limit = Some(2)), CHUNKED_ROUNDINGS);
}

fn large_batches_match_float64(target: &Target) {
    let many = Vec::from_iter((0..1100).map(|index| index * 7 % 13));
    check_chunked(
        target,
        None,
        &[
            Case::ragged(&[2100, 3, 100, 0, 1900]),
            Case { data: Data::Raw, storing: Storing::Elsewhere, ..Case::dense(2, 1024) },
            Case { heads: [4, 20], ..Case::dense(1, 530) },
            Case { heads: [1, 4], ..Case::ragged(&[30, 150, 64].repeat(7)) },
            Case { dtype: F16, heads: [2, 4], ..Case::dense(1, 1900) },
            Case { size: 64, heads: [1, 1], ..Case::ragged(&many) },
        ],
    );
}

/// The simulator and the canaries see any stray access. The pool's first slot is no sequence's.
fn wild_offsets_stay_in_bounds(target: &Target) {
    let cases = [(6, [-5, 1 << 40, 3, 7]), (90, [70, -1, 1 << 32, 2]), (90, [0, 92, 0, 92])];
    target.each(cases, |target, &(tokens, offsets)| {
        let case = Case { size: 64, dtype: F16, heads: [1, 1], ..Case::ragged(&[tokens, 0, 0]) };
        let ([_, wild, _], [_, sound, _]) =
            (case.run_with_offsets(&target.stream, Some(&offsets)), case.run(&target.stream));
        assert_eq!(wild.values[..64 * 64], sound.values[..64 * 64]);
    });
}

fn invariant_bits_ignore_layouts(target: &Target) {
    let stream = with(target, |settings| settings.batch_invariant = true);
    let case = Case { size: 64, dtype: F16, data: Data::Raw, ..Case::dense(1, 40) };
    let odd = Case { inputs: Layout::SPACED, states: Layout::COLUMNS, ..case.clone() };
    case.check(&stream, 0.0);
    for (found, expected) in odd.run(&stream).iter().zip(&case.run(&stream)) {
        found.assert_equals(expected);
    }
}
