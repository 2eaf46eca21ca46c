//! BF16 queries over a latent cache of E4M3, which Hopper scales into the range of FP16.

use ferrogemm_suite::Target;

use super::cache::{Cache, Stored, Table};
use super::case::{Case, JOINED, LATENT, Sequence};
use super::streams;

/// One warp's rows, and half of the next one's.
const HEADS: usize = 24;

fn case(keys: &[usize]) -> Case {
    let cache = Cache { stored: Stored::Fp8, ..Cache::new(16, Table::Csr) };
    Case::latent(HEADS, cache).decoding(1, keys)
}

fn scale_heads(sequence: &mut Sequence, factor: impl Fn(usize) -> f64) {
    for (head, query) in sequence.query.values.chunks_mut(JOINED).enumerate() {
        query.iter_mut().for_each(|value| *value *= factor(head));
    }
}

/// The scale undoes the factor, so the ordinary call's bound holds. Its keys are split.
pub fn queries_of_any_magnitude(target: &Target) {
    let ordinary = case(&[170]);
    let expected = ordinary.expected(&ordinary.generate());
    target.each([60, -60], |target, &power| {
        let mut sequences = ordinary.generate();
        scale_heads(&mut sequences[0], |_| 2f64.powi(power));
        let scale = ordinary.scale.map(|scale| scale / 2f32.powi(power));
        for stream in streams(target, None) {
            let results = Case { scale, ..ordinary.clone() }.run(&stream, &sequences);
            ordinary.assert_close(&results, &expected, &format!("{:?}", stream.settings()));
        }
    });
}

/// Each head has a bound of its own, so that the large ones' errors hide nothing.
pub fn heads_of_unlike_magnitudes(target: &Target) {
    let factors: [fn(usize) -> f64; 4] = [
        |_| 0.0,
        |head| (head % 2) as f64,
        |head| if head % 5 == 3 { 4096.0 } else { 1.0 },
        |head| if head < 16 { 1.0 / 4096.0 } else { 1.0 },
    ];
    let case = case(&[170, 40, 170, 40]);
    let mut sequences = case.generate();
    sequences.iter_mut().zip(factors).for_each(|(sequence, factor)| scale_heads(sequence, factor));
    let expected = case.expected(&sequences);
    for stream in streams(target, None) {
        let results = case.run(&stream, &sequences);
        for head in expected.chunks(1) {
            case.assert_close(&results, head, &format!("{:?}", stream.settings()));
        }
    }
}

/// The heads that share its scale may be NaN too, but those of another sequence may not.
pub fn queries_that_are_not_finite_give_nan(target: &Target) {
    let spoiled = [
        (0, 0, f64::NAN),
        (9, LATENT - 1, f64::INFINITY),
        (15, LATENT, f64::NEG_INFINITY),
        (HEADS - 1, JOINED - 1, -f64::NAN),
        (17, JOINED - 9, f64::INFINITY),
    ];
    let case = case(&[170, 20, 20, 20, 20, 20]);
    let mut sequences = case.generate();
    let expected = case.expected(&sequences);
    for (sequence, (head, col, value)) in sequences.iter_mut().zip(spoiled) {
        sequence.query.values[head * JOINED + col] = value;
    }
    for stream in streams(target, None) {
        let (results, context) =
            (case.run(&stream, &sequences), format!("{:?}", stream.settings()));
        for (row, expected) in expected.chunks(1).enumerate() {
            let (sequence, head) = (row / HEADS, row % HEADS);
            let is_nan =
                results[sequence].iter().all(|of| of.row(0, head).iter().all(|x| x.is_nan()));
            match spoiled.get(sequence) {
                Some(own) if own.0 == head => assert!(is_nan, "{own:?} gives numbers: {context}"),
                Some(_) if is_nan => {}
                _ => case.assert_close(&results, expected, &context),
            }
        }
    }
}

/// With eight heads, two tokens share a warp.
pub fn padding_tokens_spoil_no_others(target: &Target) {
    let case = Case { heads: [8, 1], ..case(&[]).decoding(3, &[40]) };
    let sequences = case.generate();
    let expected = case.expected(&sequences);
    target.each([f64::NAN, 2f64.powi(100)], |target, &junk| {
        let mut sequences = sequences.clone();
        sequences[0].query.values[8 * JOINED..].fill(junk);
        for stream in streams(target, None) {
            let context = format!("{:?}", stream.settings());
            case.assert_close(&case.run(&stream, &sequences), &expected[..8], &context);
        }
    });
}
