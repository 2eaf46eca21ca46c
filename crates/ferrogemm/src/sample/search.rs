//! Finds the kernels that a layer needs over a range of token counts.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::cuda::recorder::{RecordedKernel, Recorder};
use crate::{DeviceSpec, Result, Settings, Stream};

/// Token counts that a thread plans for in one turn. Every window's width divides it.
const TOKENS_PER_TURN: usize = 512;
/// A window spans at most this fraction of its token count.
const WINDOWS_PER_OCTAVE: usize = 128;
/// The rows of a slab, which tiles of many tokens are made of.
const WIDEST_WINDOW: usize = 64;
/// In larger groups, one more row of tiles hardly changes a cost.
const LARGEST_UNEVEN_GROUP: usize = 16384;

/// Token counts to plan for, on one thread.
#[derive(Clone, Debug)]
pub struct Search {
    /// A run of them.
    pub tokens: RangeInclusive<usize>,
    /// The most counts that two plans may stand for, a power of two. With 1, each has its own.
    pub widest_window: usize,
}

impl Search {
    /// The widest window that misses no plan from `first` tokens on. In a grouped product it takes
    /// `tokens_per_row` to give the mean group one more row.
    pub fn safe_window(first: usize, tokens_per_row: Option<usize>) -> usize {
        // Groups are priced at several sizes around their mean, so their costs jump at any mean.
        match tokens_per_row.map(|tokens| tokens.max(1)) {
            Some(tokens) if first / tokens <= LARGEST_UNEVEN_GROUP => {
                WIDEST_WINDOW.min(1 << tokens.ilog2())
            }
            _ => WIDEST_WINDOW,
        }
    }

    /// The turns for every count up to `most`. `widest_window` is told each one's first.
    pub fn turns(
        most: usize,
        widest_window: impl Fn(usize) -> usize,
    ) -> impl Iterator<Item = Self> {
        (1..=most).step_by(TOKENS_PER_TURN).map(move |first| Self {
            tokens: first..=most.min(first + TOKENS_PER_TURN - 1),
            widest_window: widest_window(first),
        })
    }

    /// The kernels of `call`, which gets a stream that only records, and a token count. Those that
    /// it needs for fewer tokens come first.
    pub fn kernels(
        &self,
        device: &DeviceSpec,
        settings: Settings,
        call: impl Fn(&Stream, usize) -> Result<()>,
    ) -> Result<Vec<RecordedKernel>> {
        let recorder = Arc::<Recorder>::default();
        let settings = Settings { compile_only: false, ..settings };
        let stream = recorder.stream(device.clone()).with_settings(settings);
        self.visit(&mut |m| call(&stream, m).map(|()| recorder.take_launches()))?;
        Ok(recorder.kernels_in_order())
    }

    /// Plans for both ends of each window of token counts, and inside it wherever the plans differ.
    ///
    /// Costs jump where a product gains a row of tiles and change smoothly in between, so a plan that
    /// wins at both ends of a window also wins inside it.
    fn visit<Plan: PartialEq>(&self, plan: &mut impl FnMut(usize) -> Result<Plan>) -> Result<()> {
        let Self { tokens, widest_window } = self;
        let width = (1 << (tokens.start() / WINDOWS_PER_OCTAVE).max(1).ilog2()).min(*widest_window);
        for first in tokens.clone().step_by(width) {
            let (last, at_first) = ((first + width - 1).min(*tokens.end()), plan(first)?);
            if last > first {
                bisect((first, &at_first), (last, &plan(last)?), plan)?;
            }
        }
        Ok(())
    }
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
    use std::collections::BTreeSet;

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
            let search = Search { tokens: tokens.clone(), widest_window: WIDEST_WINDOW };
            search.visit(&mut plan).unwrap();
            assert!(met.len() <= 16 + 3 * 6);
            assert_eq!(BTreeSet::from_iter(met), tokens.map(plan_for).collect());
        }
    }
}
