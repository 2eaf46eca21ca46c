//! Groups along K whose scales are E8M0, packed, or for blocks of 32. Values outside the groups, and
//! the scales that no group uses, always hold NaN.

use std::ops::Range;

use ferrogemm::DType::{BF16, E4M3, E5M2, E8M0, F32, I32};
use ferrogemm::{Error, KGroupedGemm, KGroups, Operand, Stream};
use ferrogemm_suite::oracle::Expected;
use ferrogemm_suite::{
    Array, Coded, Data, Factor, Format, Kind, Layout, Placed, Rng, Target, Test, tests,
};

use crate::grouping::{self, window};

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => every_kind_of_scales, groups_outlast_their_scales, random_groups,
        no_scale_is_rounded;
        &[Kind::Cpu] => mistakes]
}

const WORDS_32: Format = Format::new(E4M3, I32, [1, 32]);
const WORDS_128: Format = Format::new(E4M3, I32, [1, 128]);
const FLOATS_32: Format = Format::new(E4M3, F32, [1, 32]);
const PAIRS: [[Format; 2]; 5] = [
    [Format::MXFP8_E5M2, Format::MXFP8],
    [WORDS_32; 2],
    [WORDS_128; 2],
    [FLOATS_32, Format::new(E4M3, F32, [32, 32])],
    [Format::new(E5M2, E8M0, [1, 128]), Format::new(E4M3, E8M0, [128, 128])],
];

#[derive(Clone, Debug)]
struct Case {
    formats: [Format; 2],
    lens: [usize; 2],
    sizes: Vec<usize>,
    alignment: usize,
    /// Of each operand's values and scales. None packs the groups' values.
    layouts: [(Option<Layout>, Layout); 2],
    /// Entries of scales to add to, or take from, those that the groups need.
    spare_entries: isize,
}

impl Case {
    fn new(formats: [Format; 2], sizes: &[usize], alignment: usize) -> Self {
        let layouts = [(Some(Layout::COLUMNS), Layout::COLUMNS); 2];
        Self { formats, lens: [136, 40], sizes: sizes.into(), alignment, layouts, spare_entries: 0 }
    }

    fn spans(&self) -> Vec<Range<usize>> {
        grouping::spans(0, &self.sizes, self.alignment)
    }

    /// The whole operand, and the numbers of each group as far as its scales reach.
    fn operand(&self, side: usize, rng: &mut Rng) -> (Coded, Vec<Factor>) {
        let (format, len, spans) = (self.formats[side], self.lens[side], self.spans());
        let (scale_type, [height, block]) = format.scales.unwrap();
        let per_entry = if scale_type == I32 { 4 } else { 1 };
        let counts: Vec<_> = self.sizes.iter().map(|size| size.div_ceil(block)).collect();
        let blocks = grouping::spans(0, &counts, per_entry);
        let entries = blocks.last().unwrap().end.div_ceil(per_entry);
        let count = entries.saturating_add_signed(self.spare_entries) * per_entry;
        let k = spans.last().unwrap().end.next_multiple_of(self.alignment);

        let mut values = Array::filled(format.values, &[len, k], f64::NAN);
        let mut scales = Array::filled(F32, &[len.div_ceil(height), count], f64::NAN);
        let mut numbers = Vec::new();
        for (span, blocks) in spans.iter().zip(blocks) {
            let reach = span.len().min(count.saturating_sub(blocks.start) * block);
            let mut part = Coded::random(format, &[len, reach], rng);
            let drawn = &mut part.scales.as_mut().unwrap().values;
            drawn.iter_mut().filter(|scale| **scale == 1.5).for_each(|scale| *scale = 0.25);
            let room = span.len().next_multiple_of(self.alignment);
            let (first, step) = match self.layouts[side].0 {
                Some(_) => (span.start, k),
                None => (span.start * len, room),
            };
            paste(&mut values, first, step, &part.values);
            paste(&mut scales, blocks.start, count, part.scales.as_ref().unwrap());
            numbers.push(part.numbers());
        }
        if self.layouts[side].0.is_none() {
            values.shape = vec![len * k];
        }
        (
            Coded { format, values, scales: Some(scales), tensor_scale: None, zero_points: None },
            numbers,
        )
    }

    fn check(target: &Target, case: &Self) {
        let (stream, rng, [m, n]) = (&target.stream, &mut Rng::with_seed(0), case.lens);
        let operands = [0, 1].map(|side| case.operand(side, rng));
        let placed = [0, 1].map(|side| {
            let (values, scales) = case.layouts[side];
            operands[side].0.place(stream, [values.unwrap_or(Layout::ROWS), scales])
        });
        let [a, b] = [0, 1].map(|side| match case.formats[side] {
            Format::MXFP8 | Format::MXFP8_E5M2 if case.alignment <= 32 => placed[side].operand(),
            format => placed[side].operand().scale_block(format.scales.unwrap().1[1]),
        });
        let sizes: Vec<_> = case.sizes.iter().map(|&size| size as i32).collect();
        let sizes = grouping::place_entries(stream, &sizes, Layout::ROWS);
        let groups = KGroups::Sizes { sizes: sizes.tensor(), alignment: case.alignment };
        let c = Array::random(F32, &[case.sizes.len(), m, n], Data::Exact, rng);
        let mut out = Placed::output(stream, &c, Layout::ROWS);
        KGroupedGemm::new(a, b.t(), groups).accumulate().run(stream, out.tensor_mut()).unwrap();

        let found = out.read();
        for (group, (a, b)) in operands[0].1.iter().zip(&operands[1].1).enumerate() {
            Expected::product(a, b, 1.0, |[_, row, col]| c.row(group, row)[col])
                .check(&window(&found, group, 0..m, 0..n), Data::Exact);
        }
    }
}

/// Writes the rows of `part` into `whole`, `step` apart from index `first` on.
fn paste(whole: &mut Array, first: usize, step: usize, part: &Array) {
    for (row, values) in part.values.chunks(part.shape[1].max(1)).enumerate() {
        whole.values[first + row * step..][..values.len()].copy_from_slice(values);
    }
}

/// Each pair of formats in another layout. Some groups start on a vector, and others do not.
fn every_kind_of_scales(target: &Target) {
    let rows = (Some(Layout::PADDED_ROWS), Layout::ROWS);
    let case = |pair: usize, alignment| Case::new(PAIRS[pair], &[160, 0, 7, 265, 33], alignment);
    let cases = [
        Case { layouts: [rows; 2], ..case(0, 1) },
        case(1, 32),
        Case { layouts: [(None, Layout::COLUMNS); 2], spare_entries: 2, ..case(2, 16) },
        case(3, 160),
        Case { layouts: [(Some(Layout::ODD_OFFSET), Layout::SPACED), rows], ..case(4, 1) },
        Case { lens: [1, 1], ..Case::new(PAIRS[1], &[1], 1) },
        Case::new(PAIRS[1], &[0, 0], 1),
    ];
    target.each(cases, Case::check);
}

fn groups_outlast_their_scales(target: &Target) {
    let cases = [PAIRS[0], PAIRS[1]]
        .map(|formats| Case { spare_entries: -2, ..Case::new(formats, &[1, 1, 1, 190, 9], 1) });
    target.each(cases, Case::check);
}

fn no_scale_is_rounded(target: &Target) {
    let stream = &target.stream;
    let values = Placed::input(stream, &Array::filled(E4M3, &[2, 64], 1.0), Layout::ROWS);
    let mut scales = Array::filled(F32, &[2, 2], 0.5);
    scales.values[3] = 1.0 + 2_f64.powi(-8);
    let scales = Placed::input(stream, &scales, Layout::ROWS);
    let a = Operand::scaled(values.tensor(), scales.tensor()).scale_block(32);
    let offsets = grouping::place_entries(stream, &[0, 32, 64], Layout::ROWS);
    let mut out = Placed::blank(stream, F32, &[2, 2, 2], Layout::ROWS);
    let gemm = KGroupedGemm::new(a, a.t(), KGroups::Offsets(offsets.tensor()));
    gemm.run(stream, out.tensor_mut()).unwrap();
    let found = out.read().values;
    assert_eq!(found[..5], [8.0; 5]);
    assert!(found[5..].iter().all(|value| value.is_nan()), "{found:?}");
}

fn random_groups(target: &Target) {
    let draw = |seed| {
        let rng = &mut Rng::with_seed(seed);
        let sizes: Vec<_> = (0..rng.usize(1..6)).map(|_| rng.usize(..200)).collect();
        let alignment = [1, 16, 128, rng.usize(1..40)][rng.usize(..4)];
        Case {
            lens: [(); 2].map(|()| rng.usize(1..20) * [1, 8][rng.usize(..2)]),
            layouts: [(); 2]
                .map(|()| ((rng.u8(..4) > 0).then(|| Layout::random(rng)), Layout::random(rng))),
            spare_entries: rng.i8(0..2).into(),
            ..Case::new(PAIRS[rng.usize(..PAIRS.len())], &sizes, alignment)
        }
    };
    let count = if target.kind == Kind::Sim { 2 } else { 60 };
    target.each((0..count).map(draw), Case::check);
}

fn mistakes(_: &Target) {
    let (stream, rng) = (&Stream::cpu(), &mut Rng::with_seed(0));
    let mut place = |format| Coded::random(format, &[8, 512], rng).place(stream, [Layout::ROWS; 2]);
    let usual = [Format::MXFP8, Format::TOKEN_FP8, WORDS_32, Format::BF16, Format::MXFP4];
    let odd = [Format::new(E4M3, E8M0, [1, 128]), FLOATS_32, Format::new(E5M2, F32, [1, 128])];
    let (usual, odd) = (usual.map(&mut place), odd.map(&mut place));
    let [mx, token, words, plain, fp4] = usual.each_ref().map(|placed| placed.operand());
    let [too_few, too_many, e5m2] = odd.each_ref().map(|placed| placed.operand());
    let bare_words =
        Operand::scaled(usual[2].values.tensor(), usual[2].scales.as_ref().unwrap().tensor());
    let sizes = grouping::place_entries(stream, &[300, 100], Layout::ROWS);
    let run = |a: Operand<'_>, b: Operand<'_>, alignment| {
        let mut out = Placed::blank(stream, BF16, &[2, 8, 8], Layout::ROWS);
        let groups = KGroups::Sizes { sizes: sizes.tensor(), alignment };
        KGroupedGemm::new(a, b.t(), groups).run(stream, out.tensor_mut()).unwrap_err()
    };
    for (a, b, start) in [
        (mx, token, "b's scales: no kernel takes unpacked scales for blocks of 128"),
        (words, mx, "b's scales: no kernel takes unpacked scales"),
        (bare_words, words, "a's scales: expected a stated block size"),
        (mx, plain, "b: no kernel takes type bf16 against e4m3"),
        (plain, mx, "b: no kernel takes type e4m3 against bf16"),
        (too_few, mx, "a's scales: expected shape [8, 16]"),
        (too_many, token, "a's scales: expected shape [8, 4]"),
        (mx.scale_block(128), token, "a's scales: expected shape [8, 4]"),
        (mx.scale_block(0), mx, "scale_block: expected one of [128, 32], got 0"),
        (mx, mx.scale_block(usize::MAX), "scale_block"),
    ] {
        let message = run(a, b, 24).to_string();
        assert!(message.starts_with(start), "{message}");
    }
    assert!(run(mx, mx, 128).to_string().starts_with("alignment: expected at most 32"));
    for (a, b) in [(fp4, fp4), (e5m2, token), (too_few.scale_block(128), token)] {
        assert!(matches!(run(a, b, 1), Error::Unsupported(_)));
    }
}
