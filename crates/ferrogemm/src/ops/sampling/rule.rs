//! A row's options, and its scores as weights. `kernels/sampling/rule.cuh` has the same bits.

use std::f32::consts::LOG2_E;

use super::philox::fraction_of;
use super::{Choice, Sampling};
use crate::cpu::{element, lines};

/// References of probabilities are no smaller, so that they have an inverse.
const TINY: f32 = power_of_two(-100);

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// 2^(24 + exponent) within 3e-7, for exponents from -64 to 0.
fn scaled_power_of_two(exponent: f32) -> f32 {
    const ROUNDER: f32 = 1.5 * power_of_two(23) + 24.0;
    // A minimax fit, whose linear term is near ln 2 but not that.
    #[allow(clippy::approx_constant)]
    const TERMS: [f32; 5] = [0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];
    let rounded = exponent + ROUNDER;
    let rest = exponent - (rounded - ROUNDER);
    let power = TERMS.iter().fold(0.001_326_472_7_f32, |power, &term| power.mul_add(rest, term));
    f32::from_bits(power.to_bits().wrapping_add(rounded.to_bits() << 23))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Rule {
    are_logits: bool,
    /// From a difference of logits to a power of two.
    scale: f32,
    /// Zero leaves all tokens, and one is greedy.
    pub top_k: usize,
    top_p: f32,
    min_p: f32,
}

impl Rule {
    /// # Safety
    /// `job` must describe host memory, and have this row.
    pub unsafe fn of(job: &Sampling, row: usize) -> Self {
        let [temperature, top_p, min_p] =
            [job.temperature, job.top_p, job.min_p].map(|choice| match choice {
                Choice::All(number) => number,
                // SAFETY: passed on from the caller.
                Choice::ByRow(vector) => unsafe { lines::read_one(&vector, [0, 0, row]) },
            });
        let top_k = match job.top_k {
            _ if job.state.is_none() || temperature.is_nan() || temperature <= 0.0 => 1,
            _ if top_p <= 0.0 => 1,
            choice => {
                let asked = match choice {
                    Choice::All(k) => k,
                    // SAFETY: passed on from the caller.
                    Choice::ByRow(vector) => unsafe { element::read_count(&vector, [0, row]) },
                };
                if asked < job.vocabulary { asked } else { 0 }
            }
        };
        Self {
            are_logits: job.are_logits,
            scale: (LOG2_E / temperature).clamp(f32::MIN_POSITIVE, f32::MAX),
            top_k,
            top_p,
            min_p: if min_p > 0.0 { min_p.min(1.0) } else { 0.0 },
        }
    }

    pub fn has_top_p(&self) -> bool {
        self.top_p < 1.0
    }

    pub fn allows(&self, score: f32) -> bool {
        score > if self.are_logits { f32::NEG_INFINITY } else { 0.0 }
    }

    /// Whether a row with this best score has nothing to draw.
    pub fn is_greedy(&self, best: f32) -> bool {
        self.top_k == 1 || best == f32::INFINITY || (!self.are_logits && best < TINY)
    }

    /// What weights are relative to, among scores up to `largest`.
    fn reference_for(&self, largest: f32) -> f32 {
        match self.are_logits {
            true => largest,
            false => f32::from_bits(largest.max(TINY).to_bits() & 0x7f80_0000),
        }
    }

    /// 2^24 for the reference itself.
    fn weight(&self, score: f32, largest: f32) -> f32 {
        let reference = self.reference_for(largest);
        match self.are_logits {
            true => scaled_power_of_two(((score - reference) * self.scale).max(-64.0)),
            false => score * f32::from_bits((278 << 23) - reference.to_bits()),
        }
    }

    /// A token's weight within a group that has this `largest` score.
    pub fn points(&self, score: f32, largest: f32) -> u32 {
        self.weight(score, largest).round_ties_even() as u32
    }

    /// Mass is relative to the row's `best` score.
    pub fn mass_of_token(&self, score: f32, best: f32) -> u64 {
        (self.weight(score, best) * power_of_two(18)) as u64
    }

    pub fn mass_of_points(&self, points: u32, largest: f32, best: f32) -> u64 {
        (points as f32 * (self.weight(self.reference_for(largest), best) * power_of_two(-6))) as u64
    }

    /// A token is in the nucleus if those before it have less than this.
    pub fn nucleus(&self, mass: u64) -> u64 {
        match self.has_top_p() {
            true => fraction_of(mass, (self.top_p * power_of_two(64)) as u64).max(1),
            false => u64::MAX,
        }
    }

    pub fn passes_min_p(&self, score: f32, best: f32) -> bool {
        self.weight(score, best) >= self.min_p * self.weight(best, best)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn powers_of_two_are_as_close_as_stated() {
        for exponent in (0..=64_000).map(|step| step as f32 / -1000.0) {
            let exact = (24.0 + f64::from(exponent)).exp2();
            assert!((f64::from(scaled_power_of_two(exponent)) / exact - 1.0).abs() < 3e-7);
        }
    }
}
