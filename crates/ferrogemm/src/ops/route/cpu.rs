//! Routing on the host. `kernels/route/route.cuh` follows the same rules.

use std::iter::repeat_n;

use super::{GroupLimit, Routing, Scores};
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
            let score = scorer(job, logits);
            let slots = match &job.chosen {
                Some(chosen) => (0..job.top_k)
                    .map(|slot| usize::try_from(element::read_index(chosen, [token, slot])).ok())
                    .map(|id| id.filter(|&id| id < job.experts))
                    .collect(),
                None => choose(job, &score, logits, &bias),
            };
            lines::write(&job.weights, [0, token, 0], &weigh(job, &score, logits, &slots));
            for (slot, expert) in slots.iter().enumerate() {
                element::write_index(&job.ids, [token, slot], expert.map_or(-1, |id| id as i32));
            }
        }
    });
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// Above 20, softplus rounds to its argument, whose exponential may overflow.
fn sqrt_softplus(logit: f32) -> f32 {
    if logit > 20.0 { logit } else { logit.exp().ln_1p() }.sqrt()
}

/// From each of a token's `logits` to its score. Where logits are compared, a softmax is not yet
/// divided by its sum, which renormalizing would cancel.
fn scorer(job: &Routing, logits: &[f32]) -> impl Fn(f32) -> f32 {
    let (mut largest, mut factor) = (0.0, 1.0);
    if job.scores == Scores::Softmax {
        largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if !job.compares_logits {
            factor = logits.iter().map(|logit| (logit - largest).exp()).sum::<f32>().recip();
        }
    }
    move |logit| match job.scores {
        Scores::Softmax => (logit - largest).exp() * factor,
        Scores::Sigmoid => sigmoid(logit),
        Scores::SqrtSoftplus => sqrt_softplus(logit),
    }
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

fn choose(
    job: &Routing,
    score: impl Fn(f32) -> f32,
    logits: &[f32],
    bias: &[f32],
) -> Vec<Option<usize>> {
    let key = |(&logit, bias)| if job.compares_logits { logit } else { score(logit) + bias };
    let scores: Vec<_> = logits.iter().zip(bias).map(key).map(comparable).collect();
    let chosen = match job.groups {
        None => best(0..job.experts, &scores, job.top_k),
        Some(GroupLimit { count, kept, top_k }) => {
            let members = |group| lines::piece(group, job.experts / count, job.experts);
            let group_score = |group| {
                comparable(best(members(group), &scores, top_k).iter().map(|&id| scores[id]).sum())
            };
            let group_scores: Vec<_> = (0..count).map(group_score).collect();
            let kept = best(0..count, &group_scores, kept);
            best(kept.into_iter().flat_map(members), &scores, job.top_k)
        }
    };
    chosen.into_iter().map(Some).collect()
}

fn weigh(
    job: &Routing,
    score: impl Fn(f32) -> f32,
    logits: &[f32],
    slots: &[Option<usize>],
) -> Vec<f32> {
    let scores = || slots.iter().map(|expert| expert.map_or(0.0, |id| score(logits[id])));
    let total = if job.renormalizes {
        scores().sum::<f32>() + 1e-20
    } else if job.scores == Scores::Softmax && job.compares_logits {
        logits.iter().map(|&logit| score(logit)).sum()
    } else {
        1.0
    };
    scores().map(|score| score / total * job.scale).collect()
}
