//! MXFP8 queries and keys.

use ferrogemm::DType::{BF16, F16};
use ferrogemm_suite::{Kind, Layout, Target};

use super::case::{Case, Form, Paging};
use super::check;

fn mxfp8(heads: usize, head_size: usize, form: Form) -> Case {
    Case { is_mxfp8: true, ..Case::new(heads, head_size, form) }
}

fn ranged() -> Form {
    Form::Ranged(600, vec![[0, 600], [17, 300], [40, 40], [599, i32::MAX], [-5, 33], [9, 3]])
}

pub fn mxfp8_inputs(target: &Target) {
    let by_ids = Paging { ids: Some(vec![4, 4, 9]), ..Paging::new(64, 1, &[299, 300, 0]) };
    let odd = Paging { gap: 4, per_sequence: true, wild: true, ..Paging::new(5, 3, &[41, 1]) };
    // With so many queries each has one block, which goes round a long range several times.
    let queries = if target.kind == Kind::Gpu { 2000 } else { 70 };
    let crowd = (0..queries).map(|row| [row % 50, if row % 32 == 1 { 600 } else { 52 }]).collect();
    let cases = [
        mxfp8(2, 128, Form::Ranged(600, crowd)),
        mxfp8(64, 128, ranged()),
        Case { relative_cols: Some(270), fill: false, ..mxfp8(3, 128, ranged()) },
        Case {
            layout: Layout::SPACED,
            out_layout: Layout::COLUMNS,
            output: F16,
            ..mxfp8(12, 32, ranged())
        },
        Case { output: BF16, ..mxfp8(128, 128, Form::Paged(by_ids)) },
        Case { sliced_queries: true, ..mxfp8(20, 64, Form::Paged(odd)) },
        mxfp8(8, 32, Form::Paged(Paging::new(16, 2, &[30, 31, 0, 48]))),
        Case { relative_cols: Some(9), ..mxfp8(8, 128, Form::Ranged(0, vec![[0, 5]])) },
    ];
    target.each(cases, check);
}

pub fn mxfp8_top_k(target: &Target) {
    let paged = Form::Paged(Paging::new(16, 3, &[90, 91, 92, 5, 6, 7]));
    target.each([(ranged(), 600), (paged, 96)], |target, (form, cols)| {
        let inputs = mxfp8(16, 128, form.clone()).generate();
        // Two rows at a time, so that chunks start inside a sequence.
        let chosen = inputs.place(&target.stream).top_k(20, true, 2 * cols * size_of::<f32>());
        chosen.assert_equals(&inputs.expected_top_k(20, true));
    });
}
