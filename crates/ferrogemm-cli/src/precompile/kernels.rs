//! Finds every kernel that some layers need, at any number of tokens.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, PoisonError};

use ferrogemm::internals::{GemmLayer, RecordedKernel, Recorder, Tuning};
use ferrogemm::{DeviceSpec, Result, Settings};

use super::layer::Layer;

/// Token counts that a thread plans for in one turn. Every window's width divides it.
const TOKENS_PER_TURN: usize = 512;
/// A window spans at most this fraction of its token count.
const WINDOWS_PER_OCTAVE: usize = 128;
/// The rows of a slab, which tiles of many tokens are made of.
const WIDEST_WINDOW: usize = 64;
/// In larger groups, one more row of tiles hardly changes a cost.
const LARGEST_UNEVEN_GROUP: usize = 16384;

/// Plans for one of the turns. Any thread may call it.
pub type Turn<'a> = &'a (dyn Fn(usize) -> Result<()> + Sync);

/// The kernels of `layers` for up to `most_tokens`, under each of the `settings`, in order of name.
/// `run_turns` gets a count, and must take each turn below it.
pub fn needed<E>(
    layers: &[Layer],
    device: &DeviceSpec,
    settings: &[Settings],
    most_tokens: usize,
    run_turns: impl FnOnce(usize, Turn<'_>) -> std::result::Result<(), E>,
) -> std::result::Result<Vec<RecordedKernel>, E> {
    // A tuned plan serves a single token count, so it can lie inside a window.
    let tuning = Tuning::path().and_then(|path| Tuning::read(&path).ok());
    let is_tuned = tuning.unwrap_or_default() != Tuning::default();
    let mut turns = Vec::new();
    for layer in layers {
        let most = if layer.depends_on_tokens() { most_tokens } else { 1 };
        for first in (1..=most).step_by(TOKENS_PER_TURN) {
            let last = most.min(first + TOKENS_PER_TURN - 1);
            turns.extend(settings.iter().map(|&settings| (layer, settings, first..=last)));
        }
    }
    let found = Mutex::new(BTreeSet::new());
    run_turns(turns.len(), &|index| {
        let (layer, settings, tokens) = turns[index].clone();
        let widest = if is_tuned { 1 } else { widest_window(layer, *tokens.start()) };
        search(tokens, widest, &mut |m| {
            let recorder = Arc::new(Recorder::default());
            layer.call(&recorder.stream(device.clone()).with_settings(settings), m)?;
            let kernels = recorder.kernels();
            found.lock().unwrap_or_else(PoisonError::into_inner).extend(kernels.clone());
            Ok(kernels)
        })
    })?;
    Ok(found.into_inner().unwrap_or_else(PoisonError::into_inner).into_iter().collect())
}

/// Groups are priced at several sizes around their mean, so their costs jump at any mean.
fn widest_window(layer: &Layer, first: usize) -> usize {
    let tokens_per_row = match layer {
        Layer::Product(GemmLayer { experts: Some(_), .. }) => 1,
        Layer::Moe(sizes, _) => (sizes.total / sizes.top_k).max(1),
        _ => return WIDEST_WINDOW,
    };
    match first / tokens_per_row <= LARGEST_UNEVEN_GROUP {
        true => WIDEST_WINDOW.min(1 << tokens_per_row.ilog2()),
        false => WIDEST_WINDOW,
    }
}

/// Plans for both ends of each window of token counts, and inside it wherever the plans differ.
///
/// Costs jump where a product gains a row of tiles and change smoothly in between, so a plan that
/// wins at both ends of a window also wins inside it.
fn search<Plan: PartialEq>(
    tokens: RangeInclusive<usize>,
    widest: usize,
    plan: &mut impl FnMut(usize) -> Result<Plan>,
) -> Result<()> {
    let width = (1 << (tokens.start() / WINDOWS_PER_OCTAVE).max(1).ilog2()).min(widest);
    for first in tokens.clone().step_by(width) {
        let (last, at_first) = ((first + width - 1).min(*tokens.end()), plan(first)?);
        if last > first {
            bisect((first, &at_first), (last, &plan(last)?), plan)?;
        }
    }
    Ok(())
}

fn bisect<Plan: PartialEq>(
    low: (usize, &Plan),
    high: (usize, &Plan),
    plan: &mut impl FnMut(usize) -> Result<Plan>,
) -> Result<()> {
    let m = low.0.midpoint(high.0);
    if m == low.0 || low.1 == high.1 {
        return Ok(());
    }
    let middle = (m, &plan(m)?);
    bisect(low, middle, plan)?;
    bisect(middle, high, plan)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_meets_short_runs_of_a_plan_in_few_calls() {
        let random = &mut fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let first = 1 + TOKENS_PER_TURN * random.usize(16..2048);
            let tokens = first..=first + random.usize(..TOKENS_PER_TURN);
            let start = random.usize(tokens.clone());
            let changes = [start, start + 1, start + random.usize(2..100)];
            let plan_for = |m: usize| changes.iter().filter(|&&change| change <= m).count();
            let mut met = Vec::new();
            let mut plan = |m| {
                met.push(plan_for(m));
                Ok(plan_for(m))
            };
            search(tokens.clone(), WIDEST_WINDOW, &mut plan).unwrap();
            assert!(met.len() <= 16 + 3 * 6);
            assert_eq!(BTreeSet::from_iter(met), tokens.map(plan_for).collect());
        }
    }
}
