//! Packing UE8M0 scales on the host.

use std::ops::Range;

use super::{GroupAxis, Packing};
use crate::cpu::{element, lines, threads};
use crate::format::PER_WORD;

const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
const NAN: u8 = 0xFF;

/// # Safety
/// `job` must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run(job: &Packing) {
    let mut start = 0;
    let groups: Vec<Range<usize>> = (job.entries.iter())
        .flat_map(|entries| (0..job.groups).map(move |group| (entries, [0, group])))
        .map(|(entries, at)| {
            // SAFETY: each group has an entry.
            let group = start..unsafe { element::read_count(entries, at) }.min(i32::MAX as usize);
            start = job.alignment.map_or(0, |alignment| group.end.next_multiple_of(alignment));
            group
        })
        .collect();

    let [batch, words, rows] = job.shape;
    let threads = threads::worthwhile(batch * words * rows * PER_WORD);
    threads::for_each([batch, words, 1], 0..threads, |_, [batch, word, _]| {
        let sources = sources(job, &groups, word);
        for row in 0..rows {
            let mut codes = [0; PER_WORD];
            if job.axis != GroupAxis::Rows || groups.iter().any(|group| group.contains(&row)) {
                for (code, k) in codes.iter_mut().zip(sources.clone()) {
                    let at = [batch, k, row / job.height];
                    // SAFETY: the sources lie within the row.
                    *code = encode(unsafe { lines::read_one(&job.scales, at) });
                }
            }
            // SAFETY: the word is this task's alone.
            unsafe { *(job.out.address_of(batch, word, row) as *mut [u8; PER_WORD]) = codes };
        }
    });
}

/// The scales from a word's first to the end of its group.
fn sources(job: &Packing, groups: &[Range<usize>], mut word: usize) -> Range<usize> {
    if job.axis != GroupAxis::K {
        return word * PER_WORD..job.k;
    }
    let mut first = 0;
    for scales in groups.iter().map(|group| group.len().div_ceil(job.block)) {
        if word * PER_WORD < scales {
            return first + word * PER_WORD..job.k.min(first + scales);
        }
        word -= scales.div_ceil(PER_WORD);
        first += scales;
    }
    0..0
}

fn encode(scale: f32) -> u8 {
    let bits = scale.to_bits();
    let is_power_of_two = scale > 0.0 && bits.trailing_zeros() >= FRACTION_BITS;
    if is_power_of_two {
        (bits >> FRACTION_BITS) as u8
    } else if scale == 0.0 || scale == f32::MIN_POSITIVE / 2.0 {
        0
    } else {
        NAN
    }
}
