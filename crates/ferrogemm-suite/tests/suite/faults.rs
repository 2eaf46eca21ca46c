//! Inputs that have broken other libraries of this kind.

use ferrogemm::DType::{BF16, E4M3, F16, F32};
use ferrogemm::{
    Block, Dequantize, Error, Gemm, Operand, Quantize, Result, Stream, Tensor, TensorMut, bf16,
};
use ferrogemm_suite::oracle::{self, Expected};
use ferrogemm_suite::{Addend, Array, Case, Data, Kind, Layout, Placed, Target, Test, tests};

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => scales_are_not_rounded, awkward_shapes, results_repeat, rows_far_apart,
            bad_products_are_refused, bad_casts_are_refused, overlapping_outputs_are_refused;
        Kind::KERNELS => host_tensors_are_refused;
    ]
}

/// Multiplies ones that have the given scales.
fn product_of_ones(stream: &Stream, case: &Case, scales: [f64; 2]) -> Array {
    let mut inputs = case.generate();
    for (factor, scale) in [&mut inputs.a, &mut inputs.b].into_iter().zip(scales) {
        factor.values.values.fill(1.0);
        factor.scales.as_mut().unwrap().values.fill(scale);
    }
    inputs.place(stream).run()
}

fn scales_are_not_rounded(target: &Target) {
    let out = product_of_ones(&target.stream, &Case::new(E4M3, [4, 128, 512]), [0.75, 1.5]);
    out.assert_equals(&Array::filled(BF16, &[4, 128], 576.0));
}

fn awkward_shapes(target: &Target) {
    let base = Case::new(E4M3, [40, 136, 256]);
    let cases = [
        Case { k: 103, ..base },
        Case { k: 1, ..base },
        Case { k: 0, ..base },
        Case { m: 0, ..base },
        Case { n: 0, ..base },
        Case { batch: Some(0), ..base },
        Case { output: F16, ..base },
        Case { layouts: [Layout::ODD_OFFSET; 2], out_layout: Layout::ODD_OFFSET, ..base },
    ];
    target.each(cases, |target, case| {
        let out = product_of_ones(&target.stream, case, [1.0; 2]);
        out.assert_equals(&Array::filled(case.output, &out.shape, case.k as f64));
        Case::check(target, case);
    });
    let no_terms = Case { k: 0, bias: Some((F32, Layout::ROWS)), ..base };
    let cases = [
        Case { addend: Addend::Separate(F32, Layout::ROWS), ..no_terms },
        Case { addend: Addend::Output, input: BF16, output: F32, ..no_terms },
        Case { k: 103, input: BF16, ..base },
    ];
    target.each(cases, Case::check);
}

/// Gaussian sums round, so equal bits mean an equal order.
fn results_repeat(target: &Target) {
    let (runs, n, k) = if target.kind == Kind::Gpu { (25, 1024, 7168) } else { (3, 136, 2048) };
    target.each([1, 33, 129], |target, &m| {
        let case = Case { output: F32, data: Data::Gaussian, ..Case::new(E4M3, [m, n, k]) };
        let placed = case.generate().place(&target.stream);
        let first = placed.run();
        (1..runs).for_each(|_| placed.run().assert_equals(&first));
    });
}

/// Copies floats between any two views, as a product without terms.
pub fn copy(stream: &Stream, source: Tensor<'_>, target: TensorMut<'_>) {
    let nothing = stream.zeros::<bf16>(0).unwrap();
    let [a, b] = [0, 1].map(|axis| nothing.tensor(&[source.shape()[axis], 0]).unwrap());
    Gemm::new(a, b.t()).c(source).run(stream, target).unwrap();
}

/// On a GPU the last rows lie more than 2^32 elements in. Elsewhere that takes too much memory.
fn rows_far_apart(target: &Target) {
    let (stream, [m, n, k]) = (&target.stream, [130, 256, 256]);
    let pitch = if target.kind == Kind::Gpu { 1 << 25 } else { 1 << 9 };
    let (len, strides) = (m * pitch, [pitch, 1]);
    let mut fp8_buffer = stream.zeros::<ferrogemm::E4M3>(len).unwrap();
    let mut bf16_buffer = stream.zeros::<bf16>(len).unwrap();

    let mut inputs = Case::new(E4M3, [m, n, k]).generate();
    let x = oracle::dequantize(&inputs.a, BF16);
    inputs.a = oracle::quantize(&x, Block::PerToken, true);
    let expected = Expected::product(&inputs.a, &inputs.b, 1.0, |_| 0.0);
    let (placed, placed_x) = (inputs.place(stream), Placed::input(stream, &x, Layout::ROWS));
    let mut scales = Placed::blank(stream, F32, &[m, k / 128], Layout::ROWS);

    // An odd offset takes the general path of every kernel.
    for offset in [0, 1] {
        let far = |whole| TensorMut::as_strided(whole, offset, &[m, k], &strides).unwrap();
        let mut values = far(fp8_buffer.tensor_mut(&[len]).unwrap());
        let mut floats = far(bf16_buffer.tensor_mut(&[len]).unwrap());
        copy(stream, placed_x.tensor(), floats.reborrow());
        Quantize::new(floats.as_tensor(), Block::PerToken)
            .power_of_two_scales(true)
            .run(stream, values.reborrow(), scales.tensor_mut())
            .unwrap();
        let a = Operand::scaled(values.as_tensor(), scales.tensor());
        let mut out = placed.new_output();
        Dequantize::new(a).run(stream, out.tensor_mut()).unwrap();
        out.read().assert_equals(&x);

        Gemm::new(a, placed.b.operand().t()).run(stream, floats.reborrow()).unwrap();
        copy(stream, floats.as_tensor(), out.tensor_mut());
        let result = out.read();
        expected.check(&result, Data::Exact);

        // Here the host works out the address, so no kernel's mistake can cancel another's.
        let last_row = floats.as_tensor().as_strided((m - 1) * pitch, &[1, n], &[0, 1]).unwrap();
        let mut out = Placed::blank(stream, BF16, &[1, n], Layout::ROWS);
        copy(stream, last_row, out.tensor_mut());
        assert_eq!(out.read().values, result.row(0, m - 1));
    }
}

#[track_caller]
pub fn assert_blames(result: Result<()>, name: &str) {
    let Err(Error::InvalidArgument { argument, expected, found }) = result else {
        panic!("{name} should be refused, but the call gave {result:?}");
    };
    assert_eq!(argument, name, "expected {expected}, got {found}");
}

#[track_caller]
pub fn assert_lacks_kernel(result: Result<()>, name: &str) {
    let Err(Error::Unsupported(message)) = result else {
        panic!("{name} should be unsupported, but the call gave {result:?}");
    };
    assert!(message.starts_with(&format!("{name}: ")), "{message}");
}

fn bad_products_are_refused(target: &Target) {
    let stream = &target.stream;
    let inputs = Case::new(E4M3, [40, 136, 256]).generate();
    let placed = inputs.place(stream);
    let (a, b, a_values) = (placed.a.operand(), placed.b.operand().t(), placed.a.values.tensor());
    let other = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (three_blocks, narrow_scales) = (other(F32, &[40, 3]), other(BF16, &[40, 2]));
    let (wide_b, vector) = (other(BF16, &[256, 136]), other(BF16, &[40]));

    let mut out = placed.new_output();
    for (gemm, name) in [
        (Gemm::new(Operand::scaled(a_values, three_blocks.tensor()), b), "a's scales"),
        (Gemm::new(Operand::scaled(a_values, narrow_scales.tensor()), b), "a's scales"),
        (Gemm::new(a_values, b), "a's scales"),
        (Gemm::new(vector.tensor(), b), "a"),
        (Gemm::new(a, b.t()), "b"),
        (Gemm::new(a, a.t()), "out"),
        (Gemm::new(a, b).c(three_blocks.tensor()), "c"),
        (Gemm::new(a, b).bias(vector.tensor()), "bias"),
    ] {
        assert_blames(gemm.run(stream, out.tensor_mut()), name);
    }
    assert_lacks_kernel(Gemm::new(a, wide_b.tensor()).run(stream, out.tensor_mut()), "b");
    let one_row_for_all = out.tensor_mut().as_strided(0, &[40, 136], &[0, 1]).unwrap();
    assert_blames(Gemm::new(a, b).run(stream, one_row_for_all), "out");
    out.read().assert_equals(&out.initial);
    inputs.expected().check(&placed.run(), Data::Exact);
}

fn bad_casts_are_refused(target: &Target) {
    let stream = &target.stream;
    let new = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (mut x, vector) = (new(BF16, &[4, 256]), new(BF16, &[256]));
    let (mut values, mut scales) = (new(E4M3, &[4, 256]), new(F32, &[4, 2]));
    for (x, block, name) in [
        (vector.tensor(), Block::PerToken, "x"),
        (x.tensor().t(), Block::PerToken, "values"),
        (x.tensor(), Block::PerChannel, "scales"),
    ] {
        let quantize = Quantize::new(x, block);
        assert_blames(quantize.run(stream, values.tensor_mut(), scales.tensor_mut()), name);
    }
    for (operand, name) in [
        (values.tensor().into(), "scales"),
        (Operand::scaled(values.tensor(), scales.tensor().t()), "scales"),
        (Operand::scaled(vector.tensor(), scales.tensor()), "values"),
        (Operand::scaled(values.tensor(), scales.tensor()).t(), "out"),
    ] {
        assert_blames(Dequantize::new(operand).run(stream, x.tensor_mut()), name);
    }
    [x, values, scales].iter().for_each(|output| output.read().assert_equals(&output.initial));
}

fn overlapping_outputs_are_refused(target: &Target) {
    let stream = &target.stream;
    let square = Placed::output(stream, &Array::filled(BF16, &[64, 64], 1.0), Layout::ROWS);
    let other = Placed::input(stream, &square.initial, Layout::ROWS);
    let (shared, other) = (square.tensor(), other.tensor());
    for gemm in [Gemm::new(shared, other), Gemm::new(other, other).c(shared.t())] {
        // SAFETY: the memory is writable, and the call is refused before it is touched.
        assert_blames(gemm.run(stream, unsafe { TensorMut::assume_writable(shared) }), "out");
    }
    square.read().assert_equals(&square.initial);
}

fn host_tensors_are_refused(target: &Target) {
    let inputs = Case::new(E4M3, [40, 136, 256]).generate();
    let (placed, host) = (inputs.place(&target.stream), inputs.place(&Stream::cpu()));
    let mixed = Operand::scaled(placed.a.values.tensor(), host.a.scales.as_ref().unwrap().tensor());
    let mut out = placed.new_output();
    let gemm = Gemm::new(mixed, placed.b.operand().t());
    assert_blames(gemm.run(&target.stream, out.tensor_mut()), "a's scales");
    assert_blames(placed.gemm().run(&Stream::cpu(), out.tensor_mut()), "a");
    assert_blames(placed.gemm().run(&target.stream, host.new_output().tensor_mut()), "out");
    out.read().assert_equals(&out.initial);
    inputs.expected().check(&placed.run(), Data::Exact);
}
