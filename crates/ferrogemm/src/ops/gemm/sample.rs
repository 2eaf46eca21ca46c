//! Sample calls of the products.

use std::iter::{repeat, repeat_n};

use super::case::{Part, ProductCase};
use super::dense::Gemm;
use super::grouped::{GroupedGemm, RowGroups};
use super::k_grouped::{KGroupedGemm, KGroups};
use super::kind::{Input, ProductKind};
use super::pre_pass::k_group_table::KGroupTableKernel;
use super::pre_pass::unpack_scales::UnpackScalesKernel;
use crate::DType::{self, BF16, F16, F32, I32, I64};
use crate::kernel::repack::RepackKernel;
use crate::ops::quantize;
use crate::sample::{Array, Quantized, Rig, Sample};
use crate::{Format, Operand, Result};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::exact("gemm, BF16", |rig| {
        rig.use_few_multiprocessors();
        dense(rig, ProductKind::BF16, [250, 760, 328], BF16)
    }),
    Sample::exact("gemm, FP16, transposed, with terms", transposed_f16),
    Sample::exact("gemm, FP8", |rig| {
        rig.use_few_multiprocessors();
        dense(rig, ProductKind::FP8, [250, 376, 656], BF16)
    }),
    Sample::exact("gemm, FP8, few rows and odd K", |rig| {
        dense(rig, ProductKind::FP8, [7, 136, 2003], BF16)
    }),
    Sample::exact("gemm, FP8, a scale for each row", |rig| {
        rig.use_few_multiprocessors();
        dense(rig, "row:row".parse()?, [250, 376, 656], BF16)
    }),
    Sample::exact("gemm, MXFP8 by MXFP4", |rig| {
        dense(rig, "mxfp8:mxfp4".parse()?, [13, 136, 384], F32)
    }),
    Sample::exact("gemm, FP8 by MXFP4", |rig| dense(rig, "fp8_fp4".parse()?, [45, 136, 640], BF16)),
    Sample::exact("gemm, FP8 by MXFP4, many rows", |rig| {
        rig.force_on_hopper("256x128");
        dense(rig, "fp8_fp4".parse()?, [200, 136, 640], BF16)
    }),
    Sample::exact("gemm, FP8 by MXFP4, deep stages", |rig| {
        rig.force_on_hopper("128x16_swapped_deep");
        dense(rig, "fp8_fp4".parse()?, [13, 136, 640], BF16)
    }),
    Sample::exact("gemm, BF16 by MXFP4", |rig| dense(rig, "mxfp4".parse()?, [45, 136, 640], BF16)),
    Sample::exact("gemm, FP16 by MXFP4", |rig| {
        dense(rig, "f16:mxfp4".parse()?, [45, 136, 640], F32)
    }),
    Sample::exact("gemm, BF16 by INT4", |rig| dense(rig, "int4".parse()?, [13, 136, 1280], F32)),
    Sample::exact("gemm, FP16 by INT4 with zero points", |rig| {
        rig.force_on_hopper("wgmma_128x32_warps4_stages3");
        dense(rig, "f16:int4_g32_f16_zp".parse()?, [21, 136, 352], F32)
    }),
    Sample::exact("gemm, FP8, split tail", split_tail),
    Sample::exact("grouped gemm, labels", labelled_groups),
    Sample::exact("grouped gemm, padded labels", padded_groups),
    Sample::exact("grouped gemm, counts", masked_groups),
    Sample::exact("grouped gemm, int64 offsets", wide_offsets),
    Sample::exact("k-grouped gemm", k_groups),
    Sample::exact("k-grouped gemm, MXFP8", microscaled_k_groups),
    Sample::compiled("gemm, pre-passes", pre_passes),
];

/// What DeepGEMM's contiguous layout pads groups to.
const ENGINES_PADDING: usize = 128;

/// A model's `[N, K]` weights, or one such matrix for each expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GemmLayer {
    /// The formats. A kind that accumulates stands for the weights' gradient, and takes no experts.
    pub kind: ProductKind,
    /// How many matrices there are, if the tokens are routed.
    pub experts: Option<usize>,
    /// N and K.
    pub shape: [usize; 2],
}

impl GemmLayer {
    /// Calls that need all of the layer's kernels for `m` tokens, in all or for each expert.
    pub fn call(self, rig: &mut Rig, m: usize) -> Result<()> {
        let Self { kind, experts, shape: [n, k] } = self;
        if let Some(groups) = experts {
            // Plans follow the rows in all while some groups are empty, then those of a group.
            let forms = [Form::Offsets, Form::Labels(&[], 1), Form::Labels(&[], ENGINES_PADDING)];
            for rows in [m, (m * groups).min(i32::MAX as usize)] {
                forms
                    .iter()
                    .try_for_each(|&form| grouped(rig, kind, groups, [rows, n, k], form))?;
            }
            return grouped(rig, kind, groups, [m, n, k], Form::Counts);
        }
        if kind.accumulates {
            // A weight gradient sums over the tokens.
            return dense(rig, kind, [n, k, m.next_multiple_of(128)], F32);
        }
        dense(rig, kind, [m, n, k], kind.output())?;
        match kind.inputs[0] {
            Input::Scaled(format) if format.is_named() => {
                quantize::sample::matrix(rig, format, [m, k])
            }
            _ => Ok(()),
        }
    }
}

fn dense(rig: &mut Rig, kind: ProductKind, shape: [usize; 3], output: DType) -> Result<()> {
    let (case, mut arrays) = (ProductCase { kind, shape, groups: None }, Vec::new());
    for (part, input) in case.inputs()? {
        let make = match part {
            Part::Scales(_) => Rig::powers_of_two,
            Part::ZeroPoints(_) => Rig::zero_points,
            _ => Rig::integers,
        };
        arrays.push((part, make(rig, input.dtype, &input.shape)?));
    }
    let view =
        |part| Ok(arrays.iter().find(|array| array.0 == part).expect("it is an input").1.view());
    rig.run_as(&case.product(view)?, output)
}

fn transposed_f16(rig: &mut Rig) -> Result<()> {
    let (batch, m, n, k) = (3, 72, 56, 150);
    let (a, b) = (rig.integers(F16, &[batch, k, m])?, rig.integers(F16, &[batch, k, n])?);
    let bias = rig.integers(F16, &[n])?;
    rig.run_as(&Gemm::new(a.view().t(), b.view()).alpha(-0.5).bias(bias.view()).accumulate(), F32)
}

/// The memory of an operand.
#[allow(clippy::large_enum_variant)]
pub(crate) enum Arrays {
    Plain(Array),
    Scaled(Quantized),
}

pub(crate) fn arrays(
    rig: &mut Rig,
    input: Input,
    batch: &[usize],
    shape: [usize; 2],
) -> Result<Arrays> {
    match input {
        Input::Plain(dtype) => rig.integers(dtype, &[batch, &shape].concat()).map(Arrays::Plain),
        Input::Scaled(format) => rig.quantized(format, batch, shape).map(Arrays::Scaled),
    }
}

pub(crate) fn operand(arrays: &Arrays) -> Operand<'_> {
    match arrays {
        Arrays::Plain(values) => values.view().into(),
        Arrays::Scaled(quantized) => quantized.operand(),
    }
}

/// Ends take the same kernels as offsets.
#[derive(Clone, Copy)]
enum Form<'a> {
    /// Of empty groups.
    Offsets,
    /// Likewise, with room for the rows in each.
    Counts,
    /// Each label with its number of rows, and what zeros fill the groups up to.
    Labels(&'a [(i32, usize)], usize),
}

fn grouped(
    rig: &mut Rig,
    kind: ProductKind,
    groups: usize,
    [m, n, k]: [usize; 3],
    form: Form<'_>,
) -> Result<()> {
    let is_masked = matches!(form, Form::Counts);
    let (a, b) = (
        arrays(rig, kind.inputs[0], &[groups][..is_masked.into()], [m, k])?,
        arrays(rig, kind.inputs[1], &[groups], [n, k])?,
    );
    let gemm = |groups| GroupedGemm::new(operand(&a), operand(&b).t(), groups);
    let Form::Labels(runs, padding) = form else {
        let len = groups + usize::from(!is_masked);
        let zeros = rig.filled(I32, &[len], |_, _| vec![0; len * size_of::<i32>()])?;
        let as_groups = if is_masked { RowGroups::Counts } else { RowGroups::Offsets };
        return rig.run(&gemm(as_groups(zeros.view()))).map(drop);
    };
    let labels = rig.filled(I32, &[m], |_, _| {
        let labels = runs.iter().flat_map(|&(label, rows)| repeat_n(label, rows)).chain(repeat(-1));
        labels.take(m).flat_map(i32::to_le_bytes).collect()
    })?;
    rig.run(&gemm(RowGroups::Labels(labels.view())).zero_padding(padding)).map(drop)
}

fn labelled_groups(rig: &mut Rig) -> Result<()> {
    rig.use_few_multiprocessors();
    grouped(
        rig,
        ProductKind::BF16,
        3,
        [260, 248, 200],
        Form::Labels(&[(2, 150), (-1, 9), (0, 101)], 1),
    )
}

fn padded_groups(rig: &mut Rig) -> Result<()> {
    rig.use_few_multiprocessors();
    let runs = Form::Labels(&[(0, 150), (-1, 106), (2, 9)], ENGINES_PADDING);
    grouped(rig, ProductKind::FP8, 3, [520, 520, 256], runs)
}

fn split_tail(rig: &mut Rig) -> Result<()> {
    rig.force_on_hopper("128x96_tail");
    dense(rig, ProductKind::FP8, [100, 88, 2304], BF16)
}

fn masked_groups(rig: &mut Rig) -> Result<()> {
    let (groups, m, n, k) = (4, 16, 136, 384);
    let a = rig.quantized(Format::FP8_TOKEN, &[groups], [m, k])?;
    let b = rig.quantized(Format::FP8_BLOCK, &[groups], [n, k])?;
    let counts = rig.indices(&[groups], &[16, 3, 0, 11])?;
    rig.run(&GroupedGemm::new(a.operand(), b.operand().t(), RowGroups::Counts(counts.view())))
        .map(drop)
}

/// The last one would be 1 in 32 bits.
fn wide_offsets(rig: &mut Rig) -> Result<()> {
    let (a, b) = (rig.integers(BF16, &[20, 64])?, rig.integers(BF16, &[2, 24, 64])?);
    let offsets =
        rig.filled(I64, &[3], |_, _| [2, 9, (1 << 32) + 1].map(i64::to_le_bytes).concat())?;
    rig.run(&GroupedGemm::new(a.view(), b.view().t(), RowGroups::Offsets(offsets.view()))).map(drop)
}

fn k_groups(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (72, 56, 384);
    let a = rig.quantized(Format::FP8_TOKEN, &[], [m, k])?;
    let b = rig.quantized(Format::FP8_TOKEN, &[], [n, k])?;
    let offsets = rig.indices(&[4], &[0, 201, 201, 320])?;
    let gemm = KGroupedGemm::new(a.operand(), b.operand().t(), KGroups::Offsets(offsets.view()));
    rig.run(&gemm.accumulate()).map(drop)
}

/// One operand has K contiguous, and the other N.
fn microscaled_k_groups(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (72, 56, 192);
    let a = rig.quantized(Format::MXFP8, &[], [m, k])?;
    let b = rig.quantized(Format::MXFP8.t(), &[], [k, n])?;
    let offsets = rig.indices(&[4], &[0, 105, 105, 160])?;
    rig.run(&KGroupedGemm::new(a.operand(), b.operand(), KGroups::Offsets(offsets.view())))
        .map(drop)
}

fn pre_passes(rig: &mut Rig) -> Result<()> {
    for element_bytes in [1, 2] {
        rig.load([false, true].map(|transposing| RepackKernel { element_bytes, transposing }))?;
        rig.load([KGroupTableKernel { element_bytes, has_plain_maps: false }])?;
    }
    rig.load([UnpackScalesKernel])
}
