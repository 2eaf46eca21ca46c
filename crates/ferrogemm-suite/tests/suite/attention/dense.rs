//! Attention over plain tensors, dense or ragged.

use ferrogemm::Causal::{BottomRight, TopLeft};
use ferrogemm::DType::{BF16, F16, F32};
use ferrogemm_suite::{Layout, Target};

use super::case::Case;
use super::{check, stretched};

pub fn masks_and_lengths(target: &Target) {
    let dense = |lengths, causal| Case { causal, ..Case::dense(64, lengths) };
    let cases = [
        Case { lengths: vec![[70, 140]; 2], heads: [4, 2], ..dense([70, 140], None) },
        Case { dtype: BF16, head_size: 128, ..dense([130, 300], Some(BottomRight)) },
        dense([20, 1300], None),
        dense([200, 200], Some(TopLeft)),
        dense([70, 200], Some(TopLeft)),
        dense([200, 70], Some(TopLeft)),
        // The first queries see no key.
        dense([270, 70], Some(BottomRight)),
        dense([5, 0], None),
        dense([0, 5], None),
        Case { lengths: Vec::new(), ..dense([5, 5], None) },
        // Decoding, where a group's heads become rows.
        Case { lengths: vec![[1, 130]; 2], heads: [6, 2], ..dense([1, 130], Some(BottomRight)) },
        Case { heads: [3, 1], ..dense([1, 9], None) },
        Case { heads: [2, 1], ..dense([1, 9], Some(TopLeft)) },
    ];
    target.each(cases, check);
}

pub fn ragged_sequences(target: &Target) {
    let lengths = [[1, 1], [0, 7], [9, 0], [140, 150], [3, 128], [64, 30]];
    let cases = [
        Case { heads: [2, 1], ..Case::ragged(64, &lengths) },
        Case { dtype: BF16, causal: Some(BottomRight), ..Case::ragged(128, &lengths) },
        Case { heads: [2, 2], causal: Some(TopLeft), ..Case::ragged(64, &lengths[2..]) },
        Case::ragged(64, &[]),
    ];
    target.each(cases, check);
}

pub fn any_strides(target: &Target) {
    let interleaved = Layout { interleaved: true, ..Layout::PADDED_ROWS };
    let layouts = [
        [interleaved; 4],
        [Layout::ODD_OFFSET, Layout::PADDED_COLUMNS, Layout::SPACED, Layout::COLUMNS],
        [Layout::COLUMNS, Layout::ROWS, Layout::ODD_OFFSET, Layout::ODD_OFFSET],
    ];
    let cases = layouts.into_iter().flat_map(|layouts| {
        [
            Case { heads: [3, 1], layouts, ..Case::ragged(64, &[]).batch(2, [19, 24]) },
            Case { heads: [2, 2], layouts, ..Case::ragged(64, &[[19, 24], [2, 5]]) },
        ]
    });
    target.each(cases, check);
}

/// The largest leaves each query one key, whose value it must return exactly.
pub fn any_scale(target: &Target) {
    let base = Case { causal: Some(BottomRight), ..Case::dense(64, [40, 150]) };
    target.each(
        [0.0, -0.2, 0.5, 1e12].map(|scale| Case { scale: Some(scale), ..base.clone() }),
        check,
    );
}

pub fn dense_head_sizes(target: &Target) {
    let base = |dtype, size| Case {
        dtype,
        heads: [2, 1],
        causal: Some(BottomRight),
        ..Case::ragged(size, &[])
    };
    let cases =
        [(base(F16, 96), 40), (base(BF16, 192), 70), (base(F16, 256), 9)].map(|(case, tokens)| {
            [case.batch(1, [tokens, 140]), case.mixing(&[[tokens, 135], [2, 0], [0, 3], [1, 33]])]
        });
    target.each_or_half(stretched(target, cases.concat()), check);
}

pub fn dense_windows_caps_and_sinks(target: &Target) {
    let sunk = Case { heads: [4, 2], sinks: Some(F32), ..Case::ragged(64, &[]) };
    let base = |window, causal| Case {
        window: Some(window),
        causal: Some(causal),
        soft_cap: Some(2.5),
        ..sunk.clone()
    };
    let cases = [
        sunk.batch(2, [5, 0]),
        Case { sinks: Some(F16), lse_base2: true, ..sunk.mixing(&[[3, 140], [2, 0], [40, 9]]) },
        base(1, BottomRight).batch(1, [70, 70]),
        base(33, BottomRight).mixing(&[[70, 300], [1, 161], [9, 4], [1, 0]]),
        // The last queries' windows lie past every key.
        Case { sinks: None, heads: [1, 1], ..base(50, TopLeft).batch(1, [270, 150]) },
        Case { heads: [1, 1], ..base(usize::MAX, BottomRight).batch(1, [70, 140]) },
    ];
    target.each_or_half(stretched(target, cases), check);
}
