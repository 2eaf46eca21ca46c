//! The embedding look-up.

use ferrogemm::DType::{BF16, F16, F32, I32, I64};
use ferrogemm::{Embedding, TensorMut};
use ferrogemm_suite::{Array, Data, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::faults::assert_blames;

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => tokens_get_their_rows_or_zeros, bad_look_ups_are_refused;]
}

fn tokens_get_their_rows_or_zeros(target: &Target) {
    let cases: [(&[usize], _, _, _); 5] = [
        (&[0], [I32, BF16], [5, 576], Layout::ROWS),
        (&[3], [I32, BF16], [0, 576], Layout::ROWS),
        (&[19], [I32, BF16], [5, 576], Layout::PADDED_ROWS),
        (&[2, 9], [I64, F32], [5, 260], Layout::ROWS),
        (&[3, 4], [I64, F16], [5, 77], Layout::COLUMNS),
    ];
    target.each(cases, |target, &(shape, [index, dtype], [rows, width], layout)| {
        let stream = &target.stream;
        let wide = if index == I64 { 4294967297.0 } else { 2147483647.0 };
        let choices = [4.0, -1.0, 0.0, 5.0, 2.0, wide, -wide];
        let tokens = Array::from_fn(index, shape, |at| choices[at % choices.len()]);
        let table = Array::random(dtype, &[rows, width], Data::Gaussian, &mut Rng::with_seed(1));
        let expected = Array::from_fn(dtype, &[shape, &[width]].concat(), |at| {
            let token = tokens.values[at / width];
            let is_inside = (0.0..rows as f64).contains(&token);
            if is_inside { table.row(0, token as usize)[at % width] } else { 0.0 }
        });
        let [tokens, table] = [tokens, table].map(|it| Placed::input(stream, &it, layout));
        let mut out = Placed::blank(stream, dtype, &expected.shape, layout);
        Embedding::new(tokens.tensor(), table.tensor()).run(stream, out.tensor_mut()).unwrap();
        out.read().assert_equals(&expected);
    });
}

fn bad_look_ups_are_refused(target: &Target) {
    let stream = &target.stream;
    let blank = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (tokens, table, mut out) = (blank(I32, &[4]), blank(F32, &[4, 4]), blank(F32, &[4, 4]));
    let (tokens, table) = (tokens.tensor(), table.tensor());
    for (name, tokens, table) in [
        ("tokens", table, table),
        ("tokens", tokens.as_strided(0, &[], &[]).unwrap(), table),
        ("table", tokens, tokens),
        ("table", tokens, table.as_strided(0, &[4], &[1]).unwrap()),
        ("out", tokens.as_strided(0, &[3], &[1]).unwrap(), table),
    ] {
        assert_blames(Embedding::new(tokens, table).run(stream, out.tensor_mut()), name);
    }
    // SAFETY: the memory is writable, and the call is refused before it is touched.
    let alias = unsafe { TensorMut::assume_writable(table) };
    assert_blames(Embedding::new(tokens, table).run(stream, alias), "out");
}
