//! Routing on the host. `kernels/route/route.cuh` follows the same rules.

use std::iter::repeat_n;

use super::Routing;
use crate::cpu::{element, lines, threads};

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(crate) unsafe fn run(job: &Routing) {
    let mut bias = vec![0.0; job.experts];
    if let Some(source) = &job.bias {
        // SAFETY: the bias has an entry for each expert.
        unsafe { lines::read(source, [0; 3], &mut bias) };
    }
    let buffers =
        repeat_n(vec![0.0; job.experts], threads::worthwhile(16 * job.tokens * job.experts));
    threads::for_each([1, 1, job.tokens], buffers, |logits, [_, _, token]| {
        // SAFETY: the token's rows lie within the tensors, and no other task has them.
        unsafe {
            lines::read(&job.logits, [0, token, 0], logits);
            let chosen = choose(job, logits, &bias);
            lines::write(&job.weights, [0, token, 0], &weigh(job, logits, &chosen));
            for (slot, &expert) in chosen.iter().enumerate() {
                element::write_index(&job.ids, [token, slot], expert as i32);
            }
        }
    });
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// NaN counts as minus infinity, and the two zeros are equal.
fn comparable(score: f32) -> f32 {
    if score.is_nan() { f32::NEG_INFINITY } else { score + 0.0 }
}

/// The `count` candidates with the best scores, best first. The lowest wins a tie.
fn best(candidates: impl Iterator<Item = usize>, scores: &[f32], count: usize) -> Vec<usize> {
    let mut order: Vec<_> = candidates.collect();
    order.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
    order.truncate(count);
    order
}

fn choose(job: &Routing, logits: &[f32], bias: &[f32]) -> Vec<usize> {
    let score =
        |(&logit, bias)| comparable(if job.is_softmax { logit } else { sigmoid(logit) + bias });
    let scores: Vec<_> = logits.iter().zip(bias).map(score).collect();
    let members = |group| lines::piece(group, job.experts / job.groups, job.experts);
    let group_score = |group| {
        comparable(best(members(group), &scores, 2).iter().map(|&expert| scores[expert]).sum())
    };
    let group_scores: Vec<_> = (0..job.groups).map(group_score).collect();
    let kept = best(0..job.groups, &group_scores, job.kept_groups);
    best(kept.into_iter().flat_map(members), &scores, job.top_k)
}

fn weigh(job: &Routing, logits: &[f32], chosen: &[usize]) -> Vec<f32> {
    let largest = logits[chosen[0]];
    let score = |logit: f32| if job.is_softmax { (logit - largest).exp() } else { sigmoid(logit) };
    let scores = || chosen.iter().map(|&expert| score(logits[expert]));
    let total = match (job.renormalizes, job.is_softmax) {
        (true, _) => scores().sum::<f32>() + 1e-20,
        (false, true) => logits.iter().map(|&logit| score(logit)).sum(),
        (false, false) => 1.0,
    };
    scores().map(|score| score / total * job.scale).collect()
}
