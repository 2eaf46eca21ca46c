//! Batch-invariant mode, and compiling without launching.

use ferrogemm::DType::{BF16, E4M3, F32};
use ferrogemm::{
    DType, Einsum, Gemm, Moe, Operand, PrenormGemm, Result, Stream, Tensor, TensorMut,
};
use ferrogemm_suite::{
    Addend, Array, Case, Data, Kind, Layout, Placed, PlacedFactor, Rng, Scaling, Target, Test,
    tests,
};

use crate::moe_case;

pub fn tests() -> Vec<Test> {
    tests![
        Kind::ALL => products_are_invariant, layers_are_invariant, projections_are_invariant,
            sums_over_a_batch_are_invariant;
        Kind::KERNELS => compiling_launches_nothing;
    ]
}

/// The first `m` rows of a matrix, or of each in a stack.
pub fn head(tensor: Tensor<'_>, m: usize) -> Tensor<'_> {
    let mut shape = tensor.shape().to_vec();
    let axis = shape.len() - 2;
    shape[axis] = m;
    tensor.as_strided(0, &shape, tensor.strides()).unwrap()
}

fn operand_head(factor: &PlacedFactor, m: usize) -> Operand<'_> {
    let values = head(factor.values.tensor(), m);
    factor
        .scales
        .as_ref()
        .map_or(values.into(), |scales| Operand::scaled(values, head(scales.tensor(), m)))
}

/// The numbers of rows to try. Gaussian sums round, so equal bits mean an equal order.
pub fn batches(target: &Target) -> [usize; 5] {
    [1, 7, 33, 129, if target.kind == Kind::Gpu { 4096 } else { 200 }]
}

/// Demands the same first row from `run` for each M and several limits on the multiprocessors.
pub fn assert_invariant(
    target: &Target,
    cols: usize,
    run: impl Fn(&Stream, usize, TensorMut<'_>) -> Result<()>,
) {
    let limits = [None, Some(112), Some(5), None, Some(131)];
    let mut first = None;
    for (m, sm_limit) in batches(target).into_iter().zip(limits) {
        let mut settings = target.stream.settings();
        (settings.batch_invariant, settings.sm_limit) = (true, sm_limit);
        let stream = target.stream.clone().with_settings(settings);
        let mut out = Placed::output(&stream, &Array::filled(F32, &[m, cols], 0.3), Layout::ROWS);
        run(&stream, m, out.tensor_mut()).unwrap();
        let row = out.read().row(0, 0).to_vec();
        assert!(row == *first.get_or_insert_with(|| row.clone()), "the row changes at M = {m}");
    }
}

fn gaussian(target: &Target, input: DType) -> Case {
    let [n, k] = if target.kind == Kind::Gpu { [4096, 7168] } else { [136, 1024] };
    Case { data: Data::Gaussian, output: F32, ..Case::new(input, [batches(target)[4], n, k]) }
}

fn products_are_invariant(target: &Target) {
    let fp8 = gaussian(target, E4M3);
    let cases = [fp8, gaussian(target, BF16), Case { scalings: [Scaling::Row; 2], ..fp8 }];
    target.each(cases, |target, case| {
        let placed = case.generate().place(&target.stream);
        let (a, b) = (&placed.a, placed.b.operand().t());
        assert_invariant(target, case.n, |stream, m, out| {
            Gemm::new(operand_head(a, m), b).alpha(0.7).accumulate().run(stream, out)
        });
    });
}

fn layers_are_invariant(target: &Target) {
    let sizes = if target.kind == Kind::Gpu { [1024, 512] } else { [256, 128] };
    let case = moe_case::Case::new([batches(target)[4], 2, 3], sizes);
    let layer = moe_case::Case { data: Data::Gaussian, ..case }.generate().place(&target.stream);
    let run = |stream: &Stream, m, out: TensorMut<'_>| {
        let [ids, weights] = [&layer.ids, &layer.weights].map(|placed| head(placed.tensor(), m));
        let (gate_up, down) = (layer.gate_up.operand(), layer.down.operand());
        Moe::new(operand_head(&layer.x, m), ids, weights, gate_up, down).run(stream, out)
    };
    assert_invariant(target, sizes[0], run);
}

fn projections_are_invariant(target: &Target) {
    let (rng, shape) = (&mut Rng::with_seed(0), |rows| [rows, 2304]);
    let [a, b] = [(BF16, batches(target)[4]), (F32, 24)].map(|(dtype, rows)| {
        let array = Array::random(dtype, &shape(rows), Data::Gaussian, rng);
        Placed::input(&target.stream, &array, Layout::ROWS)
    });
    assert_invariant(target, 24, |stream, m, out| {
        let mut squares = Placed::blank(stream, F32, &[m], Layout::ROWS);
        PrenormGemm::new(head(a.tensor(), m), b.tensor().t()).run(
            stream,
            out,
            squares.tensor_mut(),
        )?;
        stream.synchronize()
    });
}

fn sums_over_a_batch_are_invariant(target: &Target) {
    // Outside this mode, only the largest output would have too little room for its partial sums.
    let n = if target.kind == Kind::Sim { 16 } else { 1100 };
    let sizes = [batches(target)[4], n, 16];
    let case = Case { batch: Some(20), data: Data::Gaussian, ..Case::new(BF16, sizes) };
    let placed = case.generate().place(&target.stream);
    assert_invariant(target, n, |stream, m, out| {
        Einsum::new("bmk,bnk->mn", operand_head(&placed.a, m), placed.b.operand())?.run(stream, out)
    });
}

fn compiling_launches_nothing(target: &Target) {
    let case = Case { addend: Addend::Output, ..Case::new(E4M3, [40, 136, 103]) };
    let inputs = case.generate();
    let mut settings = target.stream.settings();
    settings.compile_only = true;
    let placed = inputs.place(&target.stream.clone().with_settings(settings));
    placed.run().assert_equals(inputs.c.as_ref().unwrap());

    let gpu = target.gpu.as_ref().unwrap();
    let loaded = gpu.loaded_kernels();
    Case::check(target, &case);
    // A real GPU is shared with the tests that run meanwhile.
    assert!(target.kind == Kind::Gpu || (loaded > 0 && gpu.loaded_kernels() == loaded));
}
