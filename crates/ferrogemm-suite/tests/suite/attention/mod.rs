//! Fused attention: dense, ragged, paged, latent and sparse.
//!
//! Each type, head size, cache format and option is a kernel to compile, as is having more than 64
//! rows of tokens and grouped heads. So cases share few of those, and vary all else.

mod bound;
mod cache;
mod call;
mod case;
mod clustered;
mod dense;
mod few_rows;
mod latent;
mod paged;
mod query_range;
mod random;
mod refusals;
mod score_range;
mod splitting;
mod stale_guesses;
mod tilings;
mod wild_indices;

use std::env;

use case::Case;
use ferrogemm::Stream;
use ferrogemm::internals::KernelPath;
use ferrogemm_suite::{Kind, Target, Test, tests};

use self::{
    clustered::*, dense::*, few_rows::*, latent::*, paged::*, query_range::*, random::*,
    refusals::*, score_range::*, splitting::*, stale_guesses::*, tilings::*, wild_indices::*,
};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => masks_and_lengths, ragged_sequences, any_strides, any_scale, dense_head_sizes,
            dense_windows_caps_and_sinks, paged_layouts, paged_groups_and_phases, paged_fp8,
            paged_head_sizes, paged_windows_and_sinks, paged_strides, latent_heads_and_phases,
            latent_formats, few_latent_rows, sparse_indices, split_keys_are_merged, more_sequences_than_threads,
            results_repeat, batch_invariance, random_calls, bad_offsets_stay_inside,
            few_rows_of_each_count, few_rows_in_many_short_sequences,
            empty_sequences_let_another_exceed_few_rows, queries_of_any_magnitude,
            heads_of_unlike_magnitudes, queries_that_are_not_finite_give_nan,
            padding_tokens_spoil_no_others, windows_start_inside_split_tiles, caps_of_any_size,
            steadily_rising_scores, one_key_dominates, large_scales_over_caches,
            wild_tables_stay_inside, bad_calls_are_refused, bad_options_are_refused,
            bad_paged_calls_are_refused, bad_latent_calls_are_refused;
        Kind::KERNELS => every_tiling_gives_the_same_bits, misaligned_caches_are_refused,
            clusters_of_each_size;
        &[Kind::Sim] => heads_in_bands, stale_guesses_change_no_bit;
        &[Kind::Cpu] => kernels_compile_cleanly, narrow_heads_fit_ada;
    ]
}

/// A stream for each path that the device can take.
fn streams(target: &Target, sm_limit: Option<u32>) -> impl Iterator<Item = Stream> {
    [false, true].into_iter().filter_map(move |portable| {
        let mut settings = target.stream.settings();
        (settings.sm_limit, settings.portable) = (sm_limit, portable);
        let path = target.gpu.as_ref().map(|gpu| KernelPath::of(gpu.spec(), &settings));
        let is_taken = portable || path == Some(KernelPath::Hopper);
        is_taken.then(|| target.stream.clone().with_settings(settings))
    })
}

fn batch_invariant(stream: Stream) -> Stream {
    let mut settings = stream.settings();
    settings.batch_invariant = true;
    stream.with_settings(settings)
}

fn takes_all() -> bool {
    env::var_os("FERROGEMM_ALL_TILINGS").is_some()
}

/// The cases, and on a GPU each again with many times the keys.
fn stretched(target: &Target, cases: impl IntoIterator<Item = Case>) -> Vec<Case> {
    let factors: &[usize] = if target.kind == Kind::Gpu { &[1, 17] } else { &[1] };
    let stretch = |case: Case| {
        factors.iter().map(move |factor| {
            let lengths = case.lengths.iter().map(|&[queries, keys]| [queries, keys * factor]);
            Case { lengths: lengths.collect(), ..case.clone() }
        })
    };
    cases.into_iter().flat_map(stretch).collect()
}

fn check(target: &Target, case: &Case) {
    case.check(streams(target, None));
}
