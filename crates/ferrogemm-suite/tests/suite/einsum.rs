//! Products by expression, and those that leave gaps in their output.

use ferrogemm::DType::{BF16, E4M3, F16, F32, I32};
use ferrogemm::{Einsum, GappedGemm};
use ferrogemm_suite::oracle::Expected;
use ferrogemm_suite::{
    Addend, Array, Case, Coded, Data, Factor, Format, Kind, Layout, Placed, PlacedFactor, Rng,
    Scaling, Target, Test, tests,
};

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => batch_kept, batch_summed, scales_choose_k, gaps_stay_untouched, other_formats]
}

/// The array, whose axes `from` names, with them in the order of `to`.
fn permuted(array: &Array, from: &str, to: &str) -> Array {
    let axes: Vec<_> = to.chars().map(|axis| from.find(axis).unwrap()).collect();
    let shape: Vec<_> = axes.iter().map(|&axis| array.shape[axis]).collect();
    let blank = Array::filled(array.dtype, &shape, 0.0);
    Array::from_fn(array.dtype, &shape, |index| {
        let mut at = [0; 3];
        axes.iter().zip(blank.position(index)).for_each(|(&axis, place)| at[axis] = place);
        array.row(at[0], at[1])[at[2]]
    })
}

fn batch_kept(target: &Target) {
    // Each with its letters for batch, M, N and K.
    let expressions =
        [("bhr,hdr->bhd", "hbdr"), ("bhd,hdr->bhr", "hbrd"), ("bhd,bhr->hdr", "hdrb")];
    let cases = expressions.into_iter().flat_map(|expression| {
        let plain = |input| Case { batch: Some(3), ..Case::new(input, [24, 136, 144]) };
        let (addend, scalings) = (Addend::Separate(BF16, Layout::ROWS), [Scaling::Token; 2]);
        let strided =
            Case { out_layout: Layout::SPACED, layouts: [Layout::ODD_OFFSET; 2], ..plain(E4M3) };
        [plain(BF16), plain(E4M3), Case { addend, scalings, ..strided }]
            .map(|case| (expression, case))
    });
    target.each(cases, |target, &((expr, roles), case)| {
        let (stream, inputs) = (&target.stream, case.generate());
        let order = |picks: [usize; 3]| picks.map(|pick| &roles[pick..=pick]).concat();
        let place = |factor: &Factor, from: String, to: &str| {
            let values = permuted(&factor.values, &from, to);
            let scales = factor.scales.as_ref().map(|scales| permuted(scales, &from, to));
            PlacedFactor::new(stream, &Factor { values, scales }, case.layouts[0], Layout::ROWS)
        };
        let a = place(&inputs.a, order([0, 1, 3]), &expr[..3]);
        let b = place(&inputs.b, order([0, 2, 3]), &expr[4..7]);
        let (stack, own) = (order([0, 1, 2]), &expr[9..]);
        let c = (inputs.c.as_ref())
            .map(|c| Placed::input(stream, &permuted(c, &stack, own), Layout::COLUMNS));

        let einsum = Einsum::new(expr, a.operand(), b.operand()).unwrap();
        let einsum = c.as_ref().map_or(einsum, |c| einsum.c(c.tensor()));
        let mut out = Placed::blank(stream, case.output, einsum.output_shape(), case.out_layout);
        einsum.run(stream, out.tensor_mut()).unwrap();
        inputs.expected().check(&permuted(&out.read(), own, &stack), case.data);
    });
}

/// The matrices of a factor side by side, with their scales applied.
fn along_k(factor: &Factor) -> Factor {
    let mut values = permuted(&factor.scaled(), "brk", "rbk");
    let [rows, batch, k] = values.extents();
    values.shape = vec![rows, batch * k];
    Factor { values, scales: None }
}

fn batch_summed(target: &Target) {
    let case = |input, batch, shape| Case { batch: Some(batch), ..Case::new(input, shape) };
    let cases = [
        // More entries than partial sums, and a last round that is shorter.
        Case { output: F32, ..case(BF16, 259, [8, 8, 16]) },
        Case { output: F32, ..case(BF16, 5, [140, 72, 200]) },
        Case { layouts: [Layout::PADDED_COLUMNS, Layout::SPACED], ..case(F16, 4, [9, 35, 70]) },
        Case { out_layout: Layout::PADDED_COLUMNS, ..case(E4M3, 3, [10, 136, 160]) },
        case(BF16, 1, [8, 8, 16]),
        case(BF16, 0, [8, 8, 16]),
        case(BF16, 2, [1, 1, 0]),
    ];
    target.each(cases, |target, case| {
        let (stream, inputs) = (&target.stream, case.generate());
        let placed = inputs.place(stream);
        let c = Array::random(case.output, &[case.m, case.n], Data::Exact, &mut Rng::with_seed(1));
        let mut out = Placed::output(stream, &c, case.out_layout);
        let einsum = Einsum::new("bmk,bnk->mn", placed.a.operand(), placed.b.operand()).unwrap();
        einsum.accumulate().run(stream, out.tensor_mut()).unwrap();
        let addend = |[_, row, col]: [usize; 3]| c.row(0, row)[col];
        Expected::product(&along_k(&inputs.a), &along_k(&inputs.b), 1.0, addend)
            .check(&out.read(), case.data);
    });
}

/// Of two summed axes, the scales are blocked along the first, and may be shared along the second.
fn scales_choose_k(target: &Target) {
    target.each([(3, false), (1, false), (3, true)], |target, &(batch, is_shared)| {
        let stream = &target.stream;
        let mut inputs = Case { batch: Some(batch), ..Case::new(E4M3, [10, 136, 272]) }.generate();
        let [a, b] = [&mut inputs.a, &mut inputs.b].map(|factor| {
            let scales = factor.scales.as_mut().unwrap();
            let mut given = scales.clone();
            if is_shared {
                given.shape[0] = 1;
                given.values.truncate(scales.values.len() / batch);
                scales.values = given.values.repeat(batch);
            }
            let [values, scales] =
                [&factor.values, &given].map(|part| permuted(part, "hrk", "rkh"));
            PlacedFactor::new(
                stream,
                &Factor { values, scales: Some(scales) },
                Layout::ROWS,
                Layout::ROWS,
            )
        });
        let mut out = Placed::blank(stream, F32, &[10, 136], Layout::ROWS);
        let einsum = Einsum::new("mkh,nkh->mn", a.operand(), b.operand()).unwrap();
        einsum.run(stream, out.tensor_mut()).unwrap();
        Expected::product(&along_k(&inputs.a), &along_k(&inputs.b), 1.0, |_| 0.0)
            .check(&out.read(), Data::Exact);
    });
}

fn gaps_stay_untouched(target: &Target) {
    let cases = [
        ([128, 64, 128], 2, E4M3, Scaling::Block, Layout::ROWS),
        ([100, 3, 37], 3, E4M3, Scaling::Block, Layout::PADDED_COLUMNS),
        ([64, 8, 0], 3, E4M3, Scaling::Block, Layout::ROWS),
        ([1, 2, 21], 3, E4M3, Scaling::Token, Layout::ROWS),
        ([24, 8, 40], 3, E4M3, Scaling::Tensor, Layout::ROWS),
        ([0, 5, 24], 1, BF16, Scaling::Block, Layout::ROWS),
        ([9, 0, 7], 2, BF16, Scaling::Block, Layout::ROWS),
    ];
    target.each(cases, |target, &(splits @ [left, mid, right], heads, input, scaling, layout)| {
        let (m, n, head) = (13, heads * (left + right), left + mid + right);
        let inputs = Case { scalings: [Scaling::Token, scaling], ..Case::new(input, [m, n, 144]) }
            .generate();
        let (stream, placed) = (&target.stream, inputs.place(&target.stream));
        let mut out =
            Placed::output(stream, &Array::filled(BF16, &[m, heads * head], HELD), layout);
        let gemm = GappedGemm::new(placed.a.operand(), placed.b.operand().t(), splits);
        gemm.run(stream, out.tensor_mut()).unwrap();

        inputs.expected().check(&without_gaps(&out.read(), splits), Data::Exact);
    });
}

/// What an output holds before its product.
const HELD: f64 = 0.0625;

fn without_gaps(found: &Array, [left, mid, right]: [usize; 3]) -> Array {
    let mut values = Vec::new();
    for columns in found.values.chunks(left + mid + right) {
        assert!(columns[left..][..mid].iter().all(|&value| value == HELD), "{columns:?}");
        values.extend([&columns[..left], &columns[left + mid..]].concat());
    }
    let rows = found.shape[0];
    Array { dtype: found.dtype, shape: vec![rows, values.len() / rows], values }
}

fn other_formats(target: &Target) {
    let words = Format::new(E4M3, I32, [1, 128]);
    // Only the CPU has the time for more entries than partial sums.
    let long = if target.kind == Kind::Sim { 3 } else { 259 };
    let cases = [
        ([words; 2], [3, 40, 72, 640]),
        ([Format::BF16, Format::NVFP4], [long, 5, 24, 96]),
        ([Format::MXFP4, Format::new(E4M3, F32, [32, 32])], [2, 7, 192, 160]),
    ];
    target.each(cases, |target, &(formats, [batch, m, n, k])| {
        let (stream, rng) = (&target.stream, &mut Rng::with_seed(0));
        let mut operands = |batch: &[usize]| {
            let coded = [(formats[0], m), (formats[1], n)]
                .map(|(format, rows)| Coded::random(format, &[batch, &[rows, k]].concat(), rng));
            let placed = coded.each_ref().map(|coded| coded.place(stream, [Layout::ROWS; 2]));
            (coded.map(|coded| coded.numbers()), placed)
        };
        let ([a, b], placed) = operands(&[batch]);
        let run = |expr| {
            let einsum = Einsum::new(expr, placed[0].operand(), placed[1].operand()).unwrap();
            let mut out = Placed::blank(stream, F32, einsum.output_shape(), Layout::ROWS);
            einsum.run(stream, out.tensor_mut()).unwrap();
            out.read()
        };
        Expected::product(&a, &b, 1.0, |_| 0.0)
            .check(&permuted(&run("hbr,hdr->bhd"), "bhd", "hbd"), Data::Exact);
        Expected::product(&along_k(&a), &along_k(&b), 1.0, |_| 0.0)
            .check(&run("bmk,bnk->mn"), Data::Exact);

        let (([a, b], placed), splits) = (operands(&[]), [n / 3, 5, n / 6]);
        let mut out = Placed::output(stream, &Array::filled(F32, &[m, n + 10], HELD), Layout::ROWS);
        GappedGemm::new(placed[0].operand(), placed[1].operand().t(), splits)
            .run(stream, out.tensor_mut())
            .unwrap();
        Expected::product(&a, &b, 1.0, |_| 0.0)
            .check(&without_gaps(&out.read(), splits), Data::Exact);
    });
}
