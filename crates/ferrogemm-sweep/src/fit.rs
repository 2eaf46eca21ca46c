//! Fits the cost model's coefficients to measured times.

use std::collections::HashMap;
use std::error::Error;

use ferrogemm::DeviceSpec;
use ferrogemm::internals::{CostModels, Pricing};
use rayon::prelude::*;

use crate::case::Case;
use crate::condition::Condition;
use crate::noise::noise;

const STEPS: usize = 60_000;
/// Plans that are this much slower than a case's best count for little.
const RELEVANT_SLOWDOWN: f32 = 0.25;
/// Estimates this close are about as likely to be chosen, which smooths the loss.
const CHOICE_NOISE: f32 = 0.015;

/// Grouped products are a fifth of the cases, but take most of a large model's time.
const GROUPED_WEIGHT: f32 = 2.5;
/// Holds coefficients near their present values unless the times speak against them.
const INERTIA: f32 = 0.02;

/// A plan's work, its measured microseconds and its name.
type Timing = (Pricing, f32, String);
/// Those of one case.
type Timings = Vec<Timing>;

/// Which coefficients are fitted.
#[derive(Clone, Copy)]
struct Free<'a> {
    is_mixed: bool,
    /// What their names start with.
    prefix: &'a str,
}

fn coefficients<'m>(
    models: &'m mut CostModels,
    free: Free<'_>,
) -> Vec<(&'static str, &'m mut f32)> {
    let mut all = if free.is_mixed {
        models.mixed_input.coefficients()
    } else {
        models.hopper.coefficients()
    };
    all.retain(|(name, _)| name.starts_with(free.prefix));
    all
}

/// Reads the lines that `time` printed. A line with only the name of a GPU starts that one's times.
/// Tilings that the planner no longer offers are passed over.
fn read(
    lines: impl Iterator<Item = std::io::Result<String>>,
    device: &DeviceSpec,
) -> Result<Vec<(Case, Timings)>, Box<dyn Error>> {
    let mut devices = vec![device.clone()];
    let mut cases: Vec<((Case, usize), HashMap<String, f32>)> = Vec::new();
    for line in lines {
        match line?.split('\t').collect::<Vec<_>>()[..] {
            [gpu] if !gpu.is_empty() => devices.push(DeviceSpec::named(gpu)?),
            [case, tiling, microseconds] => {
                let key = (case.parse()?, devices.len() - 1);
                let index =
                    cases.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
                        cases.push((key, HashMap::new()));
                        cases.len() - 1
                    });
                cases[index].1.insert(tiling.into(), microseconds.parse()?);
            }
            _ => {}
        }
    }
    let mut measured = Vec::new();
    for ((case, device), times) in cases {
        let [plans, _] = case.candidates(&devices[device])?;
        let timings: Timings = plans
            .iter()
            .filter_map(|plan| Some((plan.pricing(), *times.get(&plan.name())?, plan.name())))
            .collect();
        measured.extend((!timings.is_empty()).then_some((case, timings)));
    }
    Ok(measured)
}

fn fastest(timings: &Timings) -> &Timing {
    timings.iter().min_by(|first, second| first.1.total_cmp(&second.1)).expect("a case has timings")
}

/// The time lost to wrong choices, plus a pull towards right estimates that keeps the model honest.
/// Estimates are for plain cases, and must only keep their proportions under other conditions.
fn loss(model: &CostModels, case: &Case, timings: &Timings) -> f32 {
    let best = fastest(timings).1;
    let estimates: Vec<f32> =
        timings.iter().map(|(work, ..)| work.microseconds_under(model)).collect();
    let lowest = estimates.iter().copied().fold(f32::MAX, f32::min);
    let scale = if case.condition == Condition::Plain { 1.0 } else { best / lowest };
    let (mut regret, mut odds, mut error, mut weights) = (0.0, 0.0, 0.0, 0.0);
    for (&(_, measured, _), estimate) in timings.iter().zip(estimates) {
        let slowdown = (measured / best).ln();
        let chance = (-(estimate / lowest - 1.0) / CHOICE_NOISE).exp();
        let weight = (-slowdown / RELEVANT_SLOWDOWN).exp();
        regret += chance * slowdown;
        odds += chance;
        error += weight * (estimate * scale / measured).ln().abs();
        weights += weight;
    }
    regret / odds + 0.5 * error / weights
}

fn distance(mut model: CostModels, free: Free<'_>) -> f32 {
    let mut present = CostModels::FITTED;
    let pairs = coefficients(&mut model, free).into_iter().zip(coefficients(&mut present, free));
    pairs.map(|((_, new), (_, old))| (*new / *old).ln().powi(2)).sum()
}

/// Anneals from the current coefficients, and returns the best model that it met with its loss.
fn search(seed: usize, free: Free<'_>, loss: &impl Fn(&CostModels) -> f32) -> (CostModels, f32) {
    let start = (CostModels::FITTED, loss(&CostModels::FITTED));
    let (mut current, mut best) = (start, start);
    let count = coefficients(&mut current.0, free).len();
    // Each coefficient's step grows when it succeeds and shrinks when it fails.
    let mut spreads = vec![0.2_f32; count];
    let mut draws = (seed << 32..).map(noise);
    let mut draw = || draws.next().unwrap_or(0.0);
    for step in 0..STEPS {
        let moved = [step % count, (draw().abs() * 1e4) as usize % count];
        let mut trial = current.0;
        for index in moved {
            *coefficients(&mut trial, free)[index].1 *= (spreads[index] * draw()).exp();
        }
        let trial_loss = loss(&trial);
        let tolerance = 1e-3 * (1.0 - step as f32 / STEPS as f32).powi(2) * draw().abs();
        let is_accepted = trial_loss < current.1 * (1.0 + tolerance);
        for index in moved {
            spreads[index] =
                (spreads[index] * if is_accepted { 1.1 } else { 0.95 }).clamp(0.003, 0.4);
        }
        if is_accepted {
            current = (trial, trial_loss);
        }
        if trial_loss < best.1 {
            best = current;
        }
    }
    best
}

/// Prints the fitted coefficients, and how far each case's choice is from its best.
pub fn fit(
    lines: impl Iterator<Item = std::io::Result<String>>,
    device: &DeviceSpec,
    prefix: &str,
) -> Result<(), Box<dyn Error>> {
    let cases = read(lines, device)?;
    let kinds = || cases.iter().map(|(_, timings)| matches!(timings[0].0, Pricing::MixedInput(_)));
    let is_mixed = kinds().any(|is_mixed| is_mixed);
    if kinds().any(|kind| kind != is_mixed) {
        return Err("expected the times of one planner, got those of both".into());
    }
    let free = Free { is_mixed, prefix };
    if coefficients(&mut { CostModels::FITTED }, free).is_empty() {
        return Err(format!("expected the start of a coefficient's name, got {prefix:?}").into());
    }
    let total = |model: &CostModels| {
        let weight = |case: &Case| if case.product.groups.is_some() { GROUPED_WEIGHT } else { 1.0 };
        cases.iter().map(|(case, timings)| weight(case) * loss(model, case, timings)).sum::<f32>()
            + INERTIA * distance(*model, free)
    };
    let searches =
        (0..rayon::current_num_threads()).into_par_iter().map(|seed| search(seed, free, &total));
    let (mut model, _) =
        searches.min_by(|first, second| first.1.total_cmp(&second.1)).expect("there is a thread");

    let mut regret = 0.0;
    for (case, timings) in &cases {
        let estimate = |timing: &&Timing| timing.0.microseconds_under(&model);
        let chosen = timings
            .iter()
            .min_by(|first, second| estimate(first).total_cmp(&estimate(second)))
            .expect("a case has timings");
        let best = fastest(timings);
        regret += (chosen.1 / best.1).ln();
        println!(
            "{case}: {} {:.1} (estimate {:.1}), best {} {:.1}",
            chosen.2,
            chosen.1,
            estimate(&chosen),
            best.2,
            best.1
        );
    }
    println!("choices take {:.3} of the best time", (regret / cases.len() as f32).exp());
    coefficients(&mut model, free)
        .iter()
        .for_each(|(name, value)| println!("{name}: {value:.3e},"));
    Ok(())
}
