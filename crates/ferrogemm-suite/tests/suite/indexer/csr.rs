//! Keys whose pages a CSR table lists.

use ferrogemm::DType::{F32, I32, I64};
use ferrogemm::{IndexerKeys, IndexerLogits, PageTable};
use ferrogemm_suite::{Array, Layout, Placed, Rng, Target};

use super::case::Csr::{FullPages, LastLengths};
use super::case::{Case, Form, Paging};
use super::{check, check_top_k, random_lengths};
use crate::faults::assert_blames;

fn small(paging: Paging) -> Case {
    Case::new(8, 32, Form::Paged(paging))
}

pub fn csr_tables(target: &Target) {
    let many = random_lengths(70, 40, &mut Rng::with_seed(0));
    let by_ids =
        Paging { ids: Some(vec![4, 4, 9]), ..Paging::csr(LastLengths, 16, 1, &[32, 33, 5]) };
    let cases = [
        Case::new(64, 128, Form::Paged(Paging::csr(LastLengths, 64, 2, &[700, 0, 64, 1, 129]))),
        small(Paging { wild: true, ..Paging::csr(LastLengths, 16, 1, &many) }),
        small(by_ids),
        small(Paging::csr(LastLengths, 16, 1, &[0, 0])),
        Case {
            indices: I64,
            layout: Layout::SPACED,
            ..small(Paging::csr(LastLengths, 3, 7, &[100, 4, 0, 9]))
        },
        Case { indices: I64, ..small(Paging::csr(FullPages, 1, 7, &[0, 70, 3])) },
        Case { is_mxfp8: true, ..small(Paging::csr(FullPages, 16, 3, &[96, 0, 16])) },
    ];
    target.each(cases, |target, case| {
        check(target, case);
        // Two rows at a time, so that chunks start at later sequences and inside them.
        let inputs = case.generate();
        let Form::Paged(paging) = &case.form else { unreachable!() };
        let listed = inputs.place(&target.stream).parts[1].initial.values.len();
        check_top_k(
            target,
            case,
            20,
            2 * (listed * paging.page).next_multiple_of(4) * size_of::<f32>(),
        );
    });
}

/// Offsets are clamped to the list of pages, and last pages' lengths to a page.
pub fn wild_csr_tables(target: &Target) {
    let (least, most) = (-9e18, 4294967297.0);
    let offsets = [least, 2.0, 1.0, most, 4.0, -1.0, 1.0, 3.0];
    let last = [most, 5.0, least, 5.0, 5.0, 17.0, 3.0];
    let lengths = [32, 0, 32, 0, 0, 16, 19];
    target.each([I32, I64], |target, &dtype| {
        let mut inputs = small(Paging::csr(LastLengths, 16, 1, &lengths)).generate();
        // With all keys alike, only the lengths show.
        inputs.keys.fill(Some((0, 1.0)));
        let mut placed = inputs.place(&target.stream);
        let parts = [&offsets[..], &[most, 1.0, least, 0.0], &last].map(|values| {
            let array = Array { dtype, shape: vec![values.len()], values: values.into() };
            Placed::input(&target.stream, &array, Layout::ROWS)
        });
        placed.parts = parts.into();
        let expected = inputs.expected_logits();
        placed.logits(&expected.shape).assert_equals(&expected);
    });
}

pub fn bad_csr_tables(target: &Target) {
    let stream = &target.stream;
    let placed = small(Paging::csr(LastLengths, 16, 2, &[40, 20])).generate().place(stream);
    let [offsets, pages, last] = [0, 1, 2].map(|part| placed.parts[part].tensor());
    let square = pages.as_strided(0, &[2, 2], &[2, 1]).unwrap();
    let tables = [
        ("page_offsets", PageTable::csr(last, pages, None)),
        ("pages", PageTable::csr(offsets, square, None)),
        ("last_page_lengths", PageTable::csr(offsets, pages, Some(square))),
    ];
    let mut out = Placed::blank(stream, F32, &[4, 40], Layout::ROWS);
    for (name, table) in tables {
        let keys = IndexerKeys::from_page_table(placed.cache(), table);
        let logits = IndexerLogits::new(placed.q(), placed.weights.tensor(), keys);
        assert_blames(logits.run(stream, out.tensor_mut()), name);
    }
}
