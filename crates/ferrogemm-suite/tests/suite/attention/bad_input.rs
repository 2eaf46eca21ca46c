//! Calls that are refused, and integers that must not lead outside the tensors.

use ferrogemm::Causal::BottomRight;
use ferrogemm::DType::{BF16, F16, F32, I32, I64};
use ferrogemm::{Attention, DType, Error, Tensor};
use ferrogemm_suite::{Array, Data, Layout, Placed, Rng, Target};

use super::streams;

/// The simulator and the canaries show an access outside. Any average of ones is one.
pub fn bad_offsets_stay_inside(target: &Target) {
    let offsets: [(DType, [f64; 5]); 4] = [
        (I32, [0.0, 90.0, 10.0, 150.0, 3.0]),
        (I32, [-2147483648.0, -1.0, 70.0, 2147483647.0, 151.0]),
        (I64, [-9e18, 20.0, 4294967297.0, 9e18, 0.0]),
        (I64, [150.0, 100.0, 50.0, 0.0, 150.0]),
    ];
    target.each(0..offsets.len(), |target, &index| {
        for stream in streams(target, None) {
 let stream = &stream;
            let ones = Placed::input(stream, &Array::filled(F16, &[150, 1, 64], 1.0), Layout::ROWS);
            let [of_queries, of_keys] = [index, (index + 1) % offsets.len()].map(|index| {
                let (dtype, values) = offsets[index];
                Placed::input(
                    stream,
                    &Array { dtype, shape: vec![5], values: values.into() },
                    Layout::ROWS,
                )
            });
            let mut out =
                Placed::output(stream, &Array::filled(F16, &[150, 1, 64], 0.0), Layout::ROWS);
            let attention =
                Attention::new(ones.tensor(), ones.tensor(), ones.tensor()).causal(BottomRight);
            attention
                .ragged(of_queries.tensor(), of_keys.tensor())
                .run(stream, out.tensor_mut())
                .unwrap();
            assert!(out.read().values.iter().all(|value| [0.0, 1.0].contains(value)));
        }
    });
}

pub fn bad_calls_are_refused(target: &Target) {
    let (stream, rng) = (&target.stream, &mut Rng::with_seed(0));
    let mut place = |dtype, shape: &[usize]| {
        Placed::input(stream, &Array::random(dtype, shape, Data::Exact, rng), Layout::ROWS)
    };
    let placed = [
        place(F16, &[4, 5, 64]),
        place(F32, &[4, 5, 64]),
        place(BF16, &[4, 5, 64]),
        place(F16, &[3, 5, 64]),
        place(F16, &[4, 5, 32]),
        place(F16, &[5, 64]),
        place(I32, &[2]),
        place(I32, &[3]),
        place(I32, &[0]),
    ];
    let [x, wide, other, three_heads, small, flat, two, three, none] =
        placed.each_ref().map(Placed::tensor);
    let batch = |count| x.as_strided(0, &[count, 4, 5, 64], &[0, 320, 64, 1]).unwrap();
    let all = |x| Attention::new(x, x, x);
    let no_heads: Tensor<'_> = x.as_strided(0, &[0, 5, 64], x.strides()).unwrap();
    let calls = [
        ("query", all(wide)),
        ("query", all(x.as_strided(0, &[64], &[1]).unwrap())),
        ("query", all(flat).ragged(two, two)),
        ("key", Attention::new(x, other, x)),
        ("key", Attention::new(x, small, small)),
        ("key", Attention::new(x, flat, flat)),
        ("key", Attention::new(x, three_heads, three_heads)),
        ("key", Attention::new(x, no_heads, no_heads)),
        ("key", Attention::new(batch(3), batch(2), batch(2))),
        ("value", Attention::new(x, x, small)),
        ("scale", all(x).scale(f32::NAN)),
        ("scale", all(x).scale(f32::INFINITY)),
        ("query_offsets", all(x).ragged(none, none)),
        ("query_offsets", all(x).ragged(x, two)),
        ("key_offsets", all(x).ragged(two, three)),
        ("out", all(other)),
        ("out", all(three_heads)),
        ("lse", all(x)),
    ];
    let mut out = Placed::blank(stream, F16, &[4, 5, 64], Layout::ROWS);
    let mut lse = Placed::blank(stream, F32, &[5, 4], Layout::ROWS);
    for (name, call) in calls {
        let error = call.run_with_lse(stream, out.tensor_mut(), lse.tensor_mut()).unwrap_err();
        assert!(
            matches!(error, Error::InvalidArgument { argument, .. } if argument == name),
            "{name}: {error}"
        );
    }
    assert!(matches!(all(small).run(stream, out.tensor_mut()), Err(Error::Unsupported(_))));
    out.read().assert_equals(&out.initial);
}

