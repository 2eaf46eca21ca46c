//! Sampling on the host. It makes the draws of the kernels, without their shortcuts.

use std::cmp::Reverse;
use std::iter::repeat_n;

use super::philox::{fraction_of, random_fractions};
use super::rule::Rule;
use super::{ATTEMPTS, GROUP, MOST_SORTED, Sampling};
use crate::cpu::{element, lines, threads};

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(super) unsafe fn run(job: &Sampling) {
    let workers = threads::worthwhile(job.rows.saturating_mul(4 * job.vocabulary));
    let buffers = repeat_n(vec![0.0; job.vocabulary], workers);
    threads::for_each([1, 1, job.rows], buffers, |scores, [_, _, row]| {
        // SAFETY: the row lies within each tensor, and no other task has it.
        unsafe {
            lines::read(&job.scores, [0, row, 0], scores);
            let state = job.state.map_or([0; 2], |state| {
                let [seed, counter] = [0, 1].map(|col| element::read_index(&state, [row, col]));
                (state.address_of(0, row, 1) as *mut i64).write_unaligned(counter.wrapping_add(1));
                [seed as u64, counter as u64]
            });
            let token = choose(scores, Rule::of(job, row), job.is_joint, state);
            element::write_index(&job.tokens, [0, row], token as i32);
        }
    });
}

/// Is larger for a higher score, and then for a lower id.
type Key = (i32, Reverse<usize>);

fn key_of(score: f32, token: usize) -> Key {
    let magnitude = score.abs().to_bits() as i32;
    (if score < 0.0 { -magnitude } else { magnitude }, Reverse(token))
}

/// The index of the weight at this fraction of their sum, which is not zero.
fn pick(weights: &[u64], fraction: u64) -> usize {
    let (target, mut through) = (fraction_of(weights.iter().sum(), fraction), 0);
    let spans = |weight: &u64| {
        through += weight;
        through > target
    };
    weights.iter().position(spans).expect("the best token has weight")
}

fn choose(scores: &[f32], rule: Rule, is_joint: bool, state: [u64; 2]) -> usize {
    let best = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    if !rule.allows(best) {
        return 0;
    }
    if rule.is_greedy(best) {
        return scores.iter().position(|&score| score == best).expect("some token is the best");
    }
    let row = Row { scores, rule, best, state };
    let whole = (is_joint && rule.has_top_p()).then(|| row.masses_before(None).iter().sum());
    if rule.top_k == 0 {
        return row.draw_by_rejection(None, whole);
    }
    let allowed = (0..scores.len()).filter(|&token| rule.allows(scores[token]));
    let mut keys: Vec<_> = allowed.map(|token| row.key(token)).collect();
    let first_left_out = (rule.top_k < keys.len())
        .then(|| *keys.select_nth_unstable_by_key(rule.top_k, |&key| Reverse(key)).1);
    if rule.top_k > MOST_SORTED {
        return row.draw_by_rejection(first_left_out, whole);
    }
    keys.truncate(rule.top_k);
    keys.sort_unstable_by_key(|&key| Reverse(key));
    row.draw_from_sorted(&Vec::from_iter(keys.iter().map(|&(_, Reverse(token))| token)), whole)
}

/// In its methods, `whole` is the row's mass if top-p refers to that, and a `bar` leaves only the
/// tokens that rank before it.
struct Row<'a> {
    scores: &'a [f32],
    rule: Rule,
    best: f32,
    state: [u64; 2],
}

impl Row<'_> {
    fn key(&self, token: usize) -> Key {
        key_of(self.scores[token], token)
    }

    fn random(&self, attempt: u32) -> [u64; 2] {
        random_fractions(self.state[0], self.state[1], attempt)
    }

    fn draw_from_sorted(&self, tokens: &[usize], whole: Option<u64>) -> usize {
        let Self { scores, rule, best, .. } = *self;
        let mut masses: Vec<_> =
            tokens.iter().map(|&token| rule.mass_of_token(scores[token], best)).collect();
        let (nucleus, mut before) = (rule.nucleus(whole.unwrap_or(masses.iter().sum())), 0);
        for (mass, &token) in masses.iter_mut().zip(tokens) {
            let is_kept = before < nucleus && rule.passes_min_p(scores[token], best);
            before += *mass;
            *mass *= u64::from(is_kept);
        }
        tokens[pick(&masses, self.random(0)[0])]
    }

    /// Those of each of the group's tokens, and its largest score.
    fn points_before(&self, group: usize, bar: Option<Key>) -> ([u64; GROUP], f32) {
        let tokens = lines::piece(group, GROUP, self.scores.len());
        let largest = self.scores[tokens.clone()].iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let mut points = [0; GROUP];
        for (points, token) in points.iter_mut().zip(tokens) {
            if self.rule.allows(self.scores[token]) && Some(self.key(token)) > bar {
                *points = self.rule.points(self.scores[token], largest).into();
            }
        }
        (points, largest)
    }

    /// That of each group.
    fn masses_before(&self, bar: Option<Key>) -> Vec<u64> {
        let mass = |group| {
            let (points, largest) = self.points_before(group, bar);
            self.rule.mass_of_points(points.iter().sum::<u64>() as u32, largest, self.best)
        };
        (0..self.scores.len().div_ceil(GROUP)).map(mass).collect()
    }

    /// Whatever is allowed ranks before whatever was rejected, so narrowing keeps the draw exact.
    fn draw_by_rejection(&self, mut bar: Option<Key>, whole: Option<u64>) -> usize {
        let mut masses = self.masses_before(bar);
        let nucleus = self.rule.nucleus(whole.unwrap_or(masses.iter().sum()));
        let is_in_nucleus =
            |key| !self.rule.has_top_p() || self.masses_before(key).iter().sum::<u64>() < nucleus;
        let (mut attempt, mut rejected) = (0_u32, None);
        loop {
            let [of_row, of_group] = self.random(attempt);
            let group = pick(&masses, of_row);
            let token = group * GROUP + pick(&self.points_before(group, bar).0, of_group);
            let key = Some(self.key(token));
            if key > rejected
                && self.rule.passes_min_p(self.scores[token], self.best)
                && is_in_nucleus(key)
            {
                return token;
            }
            (attempt, rejected) = (attempt + 1, rejected.max(key));
            if attempt.is_multiple_of(ATTEMPTS) {
                (bar, masses) = (rejected, self.masses_before(rejected));
            }
        }
    }
}
