//! Exact conversions that turn mixed inputs into what a tiled GEMM takes.

use super::dequantize_k_groups::GroupedDequantization;
use super::k_group_table::KGroupsView;
use super::{dequantize_layer, unpack_scales};
use crate::cuda::queue::Queue;
use crate::format::Factor;
use crate::kernel::repack;
use crate::op::Job;
use crate::ops::dequantize::Dequantization;
use crate::ops::gemm::job::{Blocks, GemmJob, Grouping, Product, Split};
use crate::tensor::Matrices;
use crate::tensor::check::MAX_AXIS;
use crate::{DType, Result, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Conversion {
    /// E8M0 scales of FP8 blocks become FP32.
    UnpackScales,
    /// Each quantized operand becomes BF16, or for INT4 the type that any route rounds it to.
    Dequantize(DType),
    /// The same in one launch, for a layer whose `a` is to be rounded to MXFP8 on the way.
    DequantizeLayer,
}

impl Conversion {
    /// The one that loses nothing of this job's operands, if there is one.
    pub fn exact_for(job: &GemmJob) -> Option<Self> {
        let factors = [job.product.a, job.product.b];
        let has_fp8_blocks =
            |factor: &Factor| factor.scales.is_some_and(|scales| scales.has_fp8_blocks());
        let is_exact_in_bf16 = |factor: &Factor| match factor.scales {
            Some(scales) => scales.dtype() == DType::E8M0,
            None => factor.values.dtype == DType::BF16,
        };
        match job.grouping {
            // Validation has refused what BF16 could not hold.
            Grouping::K(_) => Some(Self::Dequantize(DType::BF16)),
            _ if job.product.k == 0 => None,
            _ if factors.iter().all(has_fp8_blocks) => Some(Self::UnpackScales),
            // The weights of groups without rows would be converted too.
            Grouping::Rows(_) => None,
            Grouping::None if factors.iter().all(is_exact_in_bf16) => {
                Some(Self::Dequantize(DType::BF16))
            }
            Grouping::None => job.product.b.rounding_under(&job.product.a).map(Self::Dequantize),
        }
    }

    /// The job on converted operands, which lie at the addresses that `allocate` gives.
    pub fn target(
        self,
        job: &GemmJob,
        mut allocate: impl FnMut(usize) -> Result<u64>,
    ) -> Result<GemmJob> {
        let [a, b] = job.product.factors().map(|(factor, shape @ [_, rows, k])| {
            let like = Matrices { dtype: DType::BF16, ..factor.values };
            Ok(match (self, factor.scales, &job.grouping) {
                (Self::UnpackScales, Some(scales), _)
                    if scales.has_fp8_blocks() && scales.dtype() != DType::F32 =>
                {
                    Factor {
                        scales: Some(unpack_scales::target(scales, shape, &mut allocate)?),
                        ..*factor
                    }
                }
                // With contiguous columns, the GEMM reads groups in place wherever they start.
                (Self::Dequantize(_), _, Grouping::K(_)) => {
                    Factor::plain(repack::target(&like, [1, k, rows], &mut allocate)?.transposed())
                }
                (Self::Dequantize(dtype), Some(scales), _) => {
                    let parts = [like, scales.entries, scales.zero_points.unwrap_or(like)];
                    let batch_stride = parts.iter().any(|part| part.batch_stride > 0).into();
                    Factor::plain(repack::target(
                        &Matrices { dtype, batch_stride, ..like },
                        shape,
                        &mut allocate,
                    )?)
                }
                (Self::DequantizeLayer, ..) => {
                    Factor::plain(repack::target(&like, shape, &mut allocate)?)
                }
                _ => *factor,
            })
        });
        let grouping = match job.grouping {
            Grouping::K(split) => {
                let (blocks, is_packed) = (Blocks::of(None), [false; 2]);
                Grouping::K(Split { blocks, scale_blocks: MAX_AXIS, is_packed, ..split })
            }
            other => other,
        };
        let [a, b]: [Result<Factor>; 2] = [a, b];
        Ok(GemmJob {
            product: Product { a: a?, b: b?, ..job.product },
            grouping,
            quantizes_a: None,
            ..*job
        })
    }

    /// Fills the operands of the job's [`Conversion::target`].
    ///
    /// # Safety
    /// Both jobs must describe memory of the queue's device that outlasts the work.
    pub unsafe fn enqueue(
        self,
        queue: &Queue,
        settings: Settings,
        job: &GemmJob,
        target: &GemmJob,
    ) -> Result<()> {
        let (product, targets) = (&job.product, [target.product.a, target.product.b]);
        if self == Self::DequantizeLayer {
            let call =
                dequantize_layer::plan(product, targets.map(|factor| factor.values), settings)?;
            // SAFETY: passed on from the caller.
            return unsafe { call.enqueue(queue) };
        }
        for (side, (&factor, shape @ [batch, len, k])) in product.factors().into_iter().enumerate()
        {
            let (Some(scales), out) = (factor.scales, targets[side].values) else { continue };
            // SAFETY: passed on from the caller. The kernel for groups clamps them.
            unsafe {
                match (targets[side].scales, &job.grouping) {
                    (Some(unpacked), _) if unpacked == scales => {}
                    (Some(unpacked), _) => {
                        unpack_scales::plan(scales, unpacked, shape, settings)?.enqueue(queue)?
                    }
                    (None, Grouping::K(split)) => {
                        let (is_packed, groups) =
                            (split.is_packed[side], KGroupsView::new(product, split));
                        let work = GroupedDequantization { factor, len, is_packed, groups, out };
                        work.plan(queue.gpu.spec(), settings).enqueue(queue)?;
                    }
                    (None, _) => {
                        let shape = [if out.batch_stride == 0 { 1 } else { batch }, len, k];
                        Dequantization { shape, values: factor.values, scales, out }
                            .run(Some(queue), settings)?;
                    }
                }
            }
        }
        Ok(())
    }
}
