//! Fits the cost model's coefficients to measured times.

use std::collections::HashMap;
use std::error::Error;

use ferrogemm::DeviceSpec;
use ferrogemm::internals::{CostModel, GemmPlan};

use crate::case::Case;
use crate::measure::noise;

const STEPS: usize = 12_000;
/// Plans that are this much slower than a case's best count for little.
const RELEVANT_SLOWDOWN: f32 = 0.25;
/// Estimates this close are about as likely to be chosen, which smooths the loss.
const CHOICE_NOISE: f32 = 0.015;

/// One case's plans, with their measured microseconds.
type Timings = Vec<(GemmPlan, f32)>;

/// Reads the lines that `time` printed. Tilings that the planner no longer offers are passed over.
fn read(
    lines: impl Iterator<Item = std::io::Result<String>>,
    device: &DeviceSpec,
) -> Result<Vec<(Case, Timings)>, Box<dyn Error>> {
    let mut cases: Vec<(Case, HashMap<String, f32>)> = Vec::new();
    for line in lines {
        if let [case, tiling, microseconds] = line?.split('\t').collect::<Vec<_>>()[..] {
            let case = case.parse()?;
            let index = cases.iter().position(|(known, _)| *known == case).unwrap_or_else(|| {
                cases.push((case, HashMap::new()));
                cases.len() - 1
            });
            cases[index].1.insert(tiling.into(), microseconds.parse()?);
        }
    }
    let mut measured = Vec::new();
    for (case, times) in cases {
        let plans = case.candidates(device)?.into_iter();
        let timings: Timings =
            plans.filter_map(|plan| Some((plan, *times.get(&plan.tiling.to_string())?))).collect();
        measured.extend((!timings.is_empty()).then_some((case, timings)));
    }
    Ok(measured)
}

fn fastest(timings: &Timings) -> &(GemmPlan, f32) {
    timings.iter().min_by(|first, second| first.1.total_cmp(&second.1)).expect("a case has timings")
}

/// The time lost to wrong choices, plus a pull towards right estimates that keeps the model honest.
fn loss(model: &CostModel, timings: &Timings) -> f32 {
    let best = fastest(timings).1;
    let estimates: Vec<f32> =
        timings.iter().map(|(plan, _)| model.microseconds(&plan.workload)).collect();
    let lowest = estimates.iter().copied().fold(f32::MAX, f32::min);
    let (mut regret, mut odds, mut error, mut weights) = (0.0, 0.0, 0.0, 0.0);
    for (&(_, measured), estimate) in timings.iter().zip(estimates) {
        let slowdown = (measured / best).ln();
        let chance = (-(estimate / lowest - 1.0) / CHOICE_NOISE).exp();
        let weight = (-slowdown / RELEVANT_SLOWDOWN).exp();
        regret += chance * slowdown;
        odds += chance;
        error += weight * (estimate / measured).ln().abs();
        weights += weight;
    }
    regret / odds + 0.5 * error / weights
}

/// Prints the fitted coefficients, and how far each case's choice is from its best.
pub fn fit(
    lines: impl Iterator<Item = std::io::Result<String>>,
    device: &DeviceSpec,
) -> Result<(), Box<dyn Error>> {
    let cases = read(lines, device)?;
    let total =
        |model: &CostModel| cases.iter().map(|(_, timings)| loss(model, timings)).sum::<f32>();
    let (mut model, mut lowest) = (CostModel::FITTED, total(&CostModel::FITTED));
    // A coefficient that these cases do not exercise would only drift.
    let matters = |index: usize| {
        let mut doubled = CostModel::FITTED;
        *doubled.coefficients()[index].1 *= 2.0;
        total(&doubled) != lowest
    };
    let is_free: Vec<bool> = (0..model.coefficients().len()).map(matters).collect();
    let mut draws = (0..).map(noise);
    for step in 0..STEPS {
        let spread = 0.25 * 0.1_f32.powf(step as f32 / STEPS as f32);
        let mut trial = model;
        for ((_, coefficient), &is_free) in trial.coefficients().into_iter().zip(&is_free) {
            // About three coefficients move at a time.
            if is_free && draws.next() > Some(1.25) {
                *coefficient *= (spread * draws.next().unwrap_or(0.0)).exp();
            }
        }
        let trial_loss = total(&trial);
        if trial_loss < lowest {
            (model, lowest) = (trial, trial_loss);
        }
    }

    let mut regret = 0.0;
    for (case, timings) in &cases {
        let estimate = |timing: &&(GemmPlan, f32)| model.microseconds(&timing.0.workload);
        let chosen = timings
            .iter()
            .min_by(|first, second| estimate(first).total_cmp(&estimate(second)))
            .expect("a case has timings");
        let best = fastest(timings);
        regret += (chosen.1 / best.1).ln();
        println!(
            "{case}: {} {:.1} (estimate {:.1}), best {} {:.1}",
            chosen.0.tiling,
            chosen.1,
            estimate(&chosen),
            best.0.tiling,
            best.1
        );
    }
    println!("choices take {:.3} of the best time", (regret / cases.len() as f32).exp());
    model.coefficients().iter().for_each(|(name, value)| println!("{name}: {value:.3e},"));
    Ok(())
}
