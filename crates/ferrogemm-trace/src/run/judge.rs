//! Decides from the worker's measurements whether a solution is right.

use serde_json::{Value, json};

use crate::document::not_finite;
use crate::schema::{Correctness, Definition, Status};

#[derive(clap::Args)]
pub struct Tolerances {
    /// An element fails if it exceeds both this absolute error and --rtol [default: 0.01; quantized MoE: 1]
    #[arg(long, value_parser = |text: &str| number(text, f64::MAX))]
    atol: Option<f64>,
    /// The relative error [default: 0.01; quantized MoE: 0.3]
    #[arg(long, value_parser = |text: &str| number(text, f64::MAX))]
    rtol: Option<f64>,
    /// The share of each output's elements that must not fail [default: 1; quantized MoE: 0.9]
    #[arg(long, value_name = "RATIO", value_parser = |text: &str| number(text, 1.0))]
    required_matched_ratio: Option<f64>,
}

fn number(text: &str, most: f64) -> Result<f64, &'static str> {
    let what = if most == 1.0 { "expected 0 to 1" } else { "expected a number, 0 or more" };
    text.parse().ok().filter(|number| (0.0..=most).contains(number)).ok_or(what)
}

pub struct Judge {
    /// The Python function that compares outputs.
    measure: &'static str,
    atol: f64,
    rtol: f64,
    matched_ratio: f64,
}

/// A finding against a solution.
pub struct Objection {
    pub status: Status,
    pub reason: String,
}

impl Judge {
    pub fn new(definition: &Definition, given: &Tolerances) -> Self {
        let has_probs = definition.inputs.iter().any(|input| input.name == "probs");
        let measure = match definition.op_type.as_str() {
            "sampling" if has_probs => "draws",
            _ if definition.is_top_k_indexer() => "sorted_scores",
            _ => "elements",
        };
        // These references keep the activation in FP32, where every kernel rounds it.
        let is_quantized_moe = definition.name.contains("moe_fp8_block_scale")
            || (definition.op_type == "moe" && definition.name.starts_with("trtllm_"));
        let [atol, rtol, ratio] =
            if is_quantized_moe { [1.0, 0.3, 0.9] } else { [0.01, 0.01, 1.0] };
        Self {
            measure,
            atol: given.atol.unwrap_or(atol),
            rtol: given.rtol.unwrap_or(rtol),
            matched_ratio: given.required_matched_ratio.unwrap_or(ratio),
        }
    }

    pub fn to_json(&self) -> Value {
        let Self { measure, atol, rtol, matched_ratio } = self;
        json!({"measure": measure, "atol": atol, "rtol": rtol, "matched_ratio": matched_ratio})
    }

    /// Weighs one trial, and adds its errors to `worst`.
    pub fn weigh(
        &self,
        definition: &Definition,
        trial: &Value,
        worst: &mut Correctness,
    ) -> Result<(), Objection> {
        let object = |status, reason| Err(Objection { status, reason });
        let list = |key: &str| trial[key].as_array().map_or(&[][..], Vec::as_slice);
        let (found, expected) = (list("found"), list("expected"));
        if found.len() != expected.len() {
            let reason = format!("{} outputs instead of {}", found.len(), expected.len());
            return object(Status::IncorrectShape, reason);
        }
        let names = || definition.outputs.iter().map(|output| &output.name);
        for (name, (found, expected)) in names().zip(found.iter().zip(expected)) {
            let kinds = [("shape", Status::IncorrectShape), ("dtype", Status::IncorrectDtype)];
            if let Some((key, status)) = kinds.iter().find(|(key, _)| found[key] != expected[key]) {
                let (found, expected) = (&found[key], &expected[key]);
                return object(*status, format!("`{name}` has the {key} {found}, not {expected}"));
            }
        }
        let mut verdict = Ok(());
        for (name, errors) in names().zip(list("errors")) {
            let figure = |key: &str| {
                let spelled = || errors[key].as_str().and_then(not_finite);
                errors[key].as_f64().or_else(spelled).unwrap_or(f64::NAN)
            };
            let (absolute, matched) = (figure("absolute"), figure("matched"));
            worst.max_absolute_error = larger(worst.max_absolute_error, absolute);
            worst.max_relative_error = larger(worst.max_relative_error, figure("relative"));
            worst.matched_ratio = Some(matched.min(worst.matched_ratio.unwrap_or(1.0)));
            let reason = if let Some(problem) = errors["problem"].as_str() {
                format!("`{name}` {problem}")
            } else if !absolute.is_finite() {
                format!("`{name}` or its reference holds NaN, or an infinity that the other lacks")
            } else if matched < self.matched_ratio {
                let share = 100.0 * (1.0 - matched);
                format!("{share:.3}% of `{name}` is out of tolerance, by up to {absolute:.3e}")
            } else if figure("distance") > chance_distance(figure("draws")) {
                format!("the distribution of `{name}` is off by {:.3}", figure("distance"))
            } else {
                continue;
            };
            verdict = verdict.and(object(Status::IncorrectNumerical, reason));
        }
        verdict
    }
}

/// Unlike `max`, this keeps NaN.
fn larger(a: f64, b: f64) -> f64 {
    if a.is_nan() || a > b { a } else { b }
}

/// The Kolmogorov-Smirnov distance that a right sampler exceeds once in a billion trials, by the
/// Dvoretzky-Kiefer-Wolfowitz inequality, and a margin for rounding at the edge of the nucleus.
fn chance_distance(draws: f64) -> f64 {
    (2e9_f64.ln() / (2.0 * draws)).sqrt() + 0.01
}
