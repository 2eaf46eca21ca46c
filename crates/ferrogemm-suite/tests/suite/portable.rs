//! What cards before Ada do in software. `ferrogemm selftest` has a call of every family, which
//! its own tests simulate, and `FERROGEMM_CAPABILITY=8.0` runs this whole suite as such a card.

use ferrogemm::{DType, E4M3, Gemm, Operand, Result};
use ferrogemm_suite::{Case, Kind, Layout, Target, Test, tests};

use crate::{prenorm, quantize};

pub fn tests() -> Vec<Test> {
    tests![&[Kind::Sim] => software_rounds_as_the_instructions_do, products_dequantize_every_code;
        Kind::KERNELS => tensors_may_end_inside_a_vector]
}

fn software_rounds_as_the_instructions_do(_: &Target) {
    let target = Target::simulating("a100", 0);
    quantize::ties_round_to_even(&target);
    quantize::dequantizes_every_code(&target);
    prenorm::b_is_rounded_to_nearest(&target);
}

/// Padded rows are read where they lie, and the allocations end with the last element. The ragged
/// stage is loaded before the mainloop if K is short, and else within it.
fn tensors_may_end_inside_a_vector(target: &Target) {
    let simulated = Target::simulating("a100", 0);
    let target = if target.kind == Kind::Sim { &simulated } else { target };
    let (rows, columns) = (Layout::PADDED_ROWS, Layout::PADDED_COLUMNS);
    let operands = [(DType::BF16, rows), (DType::BF16, columns), (DType::E4M3, rows)];
    let cases = operands.into_iter().flat_map(|(input, layout)| {
        [3, 1101, 1152].map(|k| Case { layouts: [layout; 2], ..Case::new(input, [45, 61, k]) })
    });
    target.each(cases, Case::check);
    prenorm::check_shares(target, &[([9, 8, 103], None, rows), ([1, 8, 3], None, rows)]);
}

/// Each code lies alone in its row, once in each byte of a word, and is multiplied by one.
fn products_dequantize_every_code(_: &Target) {
    const K: usize = 16;
    let stream = Target::simulating("a100", 0).stream;
    let code = |row: usize| E4M3::from_bits((row / 4) as u8);
    let value = |at: usize| if at % K == at / K % K { code(at / K) } else { E4M3::default() };
    let rows = 4 * 256;
    let run = || -> Result<Vec<f32>> {
        let a = stream.upload(&(0..rows * K).map(value).collect::<Vec<_>>())?;
        let (b, one) = (stream.upload(&[E4M3::from_f32(1.0); K])?, stream.upload(&[1.0_f32])?);
        let a = Operand::scaled(a.tensor(&[rows, K])?, one.tensor(&[])?);
        let b = Operand::scaled(b.tensor(&[1, K])?, one.tensor(&[])?);
        let mut out = stream.zeros::<f32>(rows)?;
        Gemm::new(a, b.t()).run(&stream, out.tensor_mut(&[rows, 1])?)?;
        stream.download(&out)
    };
    for (row, found) in run().unwrap().into_iter().enumerate() {
        let expected = code(row).to_f32();
        assert!(found == expected || (found.is_nan() && expected.is_nan()), "row {row}: {found}");
    }
}
