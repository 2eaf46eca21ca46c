//! The gated delta net on the host, token by token.

use std::ops::Range;

use super::job::{NORM_EPSILON, Pool, Recurrence, Sizes, Tokens};
use crate::cpu::{element, lines, threads};
use crate::tensor::Matrices;

/// Independent sums, which the compiler turns into a vector.
const LANES: usize = 8;

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(super) unsafe fn run(job: &Recurrence) {
    let Sizes { sequences, tokens, value_heads, key_size, value_size, .. } = job.sizes;
    let steps =
        if job.offsets.is_some() { tokens + sequences } else { sequences.saturating_mul(tokens) };
    let threads = threads::worthwhile(steps.saturating_mul(value_heads * key_size * value_size));
    // A task is a whole head, so that even slots or offsets that collide give no data race.
    threads::for_each([1, 1, value_heads], 0..threads, |_, [.., head]| {
        let mut state = vec![0.0; value_size * key_size];
        // SAFETY: passed on from the caller.
        (0..sequences).for_each(|sequence| unsafe { advance(job, sequence, head, &mut state) });
    });
}

/// Takes one head through one sequence.
///
/// # Safety
/// As for [`run`], and no other thread may have this head.
unsafe fn advance(job: &Recurrence, sequence: usize, head: usize, state: &mut [f32]) {
    let Sizes { key_heads, value_heads, key_size, value_size, .. } = job.sizes;
    let key_head = head / (value_heads / key_heads);
    // SAFETY: passed on from the caller. Tokens and slots are checked against their axes.
    unsafe {
        let store = |state: &[f32], step| {
            let Some(target) = locate(job.target.as_ref(), sequence, step) else { return };
            for (row, line) in state.chunks(key_size).enumerate() {
                lines::write(&target, [head, row, 0], line);
            }
        };
        match locate(job.source.as_ref(), sequence, 0) {
            None => state.fill(0.0),
            Some(source) => (state.chunks_mut(key_size).enumerate())
                .for_each(|(row, line)| lines::read(&source, [head, row, 0], line)),
        }
        let [mut query, mut key, mut line] =
            [key_size, key_size, value_size].map(|size| vec![0.0; size]);
        for (step, token) in tokens_of(job, sequence).enumerate() {
            for (view, vector) in [(&job.query, &mut query), (&job.key, &mut key)] {
                lines::read(&view.of_sequence(sequence), [key_head, token, 0], vector);
                if job.normalize {
                    let factor = (dot(vector, vector) + NORM_EPSILON).sqrt().recip();
                    vector.iter_mut().for_each(|x| *x *= factor);
                }
            }
            let at = [head, token, 0];
            let (decay, beta) = gates(job, |view| lines::read_one(&view.of_sequence(sequence), at));
            lines::read(&job.value.of_sequence(sequence), at, &mut line);
            for (row, value) in state.chunks_mut(key_size).zip(&mut line) {
                let delta = beta * (*value - decay * dot(row, &key));
                row.iter_mut().zip(&key).for_each(|(x, key)| *x = decay * *x + delta * key);
                *value = job.scale * dot(row, &query);
            }
            lines::write(&job.out.of_sequence(sequence), at, &line);
            if job.steps.is_some_and(|steps| step < steps) {
                store(state, step);
            }
        }
        if job.steps.is_none() {
            store(state, 0);
        }
    }
}

/// The decay and beta of the token whose numbers `read` gives.
fn gates(job: &Recurrence, read: impl Fn(&Tokens) -> f32) -> (f32, f32) {
    let [first, second] = job.gates.each_ref().map(&read);
    let Some(weights) = &job.gate_weights else { return (first.exp(), second) };
    let [a_log, dt_bias] = weights.each_ref().map(&read);
    let x = first + dt_bias;
    let softplus = x.max(0.0) + (-x.abs()).exp().ln_1p();
    ((-a_log.exp() * softplus).exp(), (1.0 + (-second).exp()).recip())
}

/// # Safety
/// The offsets must be host memory.
unsafe fn tokens_of(job: &Recurrence, sequence: usize) -> Range<usize> {
    let Some(offsets) = &job.offsets else { return 0..job.sizes.tokens };
    // SAFETY: passed on from the caller.
    let offset = |at| unsafe { element::read_count(offsets, [at, 0]) }.min(job.sizes.tokens);
    offset(sequence)..offset(sequence + 1)
}

/// # Safety
/// The pool's indices must be host memory.
unsafe fn locate(pool: Option<&Pool>, sequence: usize, step: usize) -> Option<Matrices> {
    let pool = pool?;
    // SAFETY: passed on from the caller.
    let read = |indices| unsafe { element::read_index(indices, [sequence, step]) };
    let slot = usize::try_from(pool.indices.as_ref().map_or(sequence as i64, read)).ok()?;
    (slot < pool.slots).then(|| pool.at(slot, step))
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        (0..LANES).for_each(|lane| sums[lane] += left[lane] * right[lane]);
    }
    left_rest.iter().zip(right_rest).map(|(left, right)| left * right).chain(sums).sum()
}
